// The pack pass for Hopper's 8-bit forward, whose values are FP8. block_sparse/int8_pack.cuh has the kernels.
#include "block_sparse/int8_pack.cuh"

struct Fp8Values {
  static constexpr float kLargest = 448;
  static constexpr uint32_t kOne = 0x38;
  static constexpr float kMostBoost = 1;  // FP8 holds small values as well as large ones

  static __device__ uint32_t pack(const float* x, float factor) {
    uint32_t word;
    asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
        " mov.b32 %0, {low, high};}"
        : "=r"(word)
        : "f"(x[0] * factor), "f"(x[1] * factor), "f"(x[2] * factor), "f"(x[3] * factor));
    return word;
  }
};

TW_PACK_KERNELS(int8_forward, Fp8Values)
