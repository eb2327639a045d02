// The pack pass for the portable 8-bit forward, whose values are INT8: SM80 and SM86 have no FP8.
// block_sparse/int8_pack.cuh has the kernels.
#include "block_sparse/int8_pack.cuh"

struct Int8Values {
  static constexpr float kLargest = 127;
  static constexpr uint32_t kOne = 1;
  static constexpr float kMostBoost = 8;  // the mean of 64 independent values is about an eighth of their size

  static __device__ uint32_t pack(const float* x, float factor) { return pack_int8(x, factor); }
};

TW_PACK_KERNELS(portable_int8_forward, Int8Values)
