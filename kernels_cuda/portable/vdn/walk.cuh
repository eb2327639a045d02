// How the VDN kernels find their rows. A row is one head of one token, and lies across adjacent threads.
#pragma once
#include <type_traits>

#include "indices.cuh"
#include "numbers.cuh"

// Numbers the rows of [frames, middle, inner, dim] tensors. Whether tokens or heads are the inner axis is the
// launcher's choice.
struct Walk {
  Divisor middle, inner;
  uint32_t last_row;  // below 2^31
  int lane_bits;      // a row lies across 2^lane_bits threads

  __device__ int lanes() const { return 1 << lane_bits; }
  __device__ uint32_t lane() const { return threadIdx.x & (lanes() - 1); }
};

// A tensor. Its strides are unsigned and count bytes, which takes fewer instructions an address than `Rows` does.
struct Operand {
  char* data;
  uint64_t frame, middle, inner;
};

// The coordinates of one row. Threads beyond the last row repeat it and store the same bits, so that nothing
// needs a guard.
struct RowCoord {
  uint32_t frame, middle, inner;

  RowCoord() = default;

  // Finds this thread's row in a group, which is as many rows as `threads` threads cover at once.
  __device__ RowCoord(const Walk& walk, uint32_t group, int threads) {
    int row = min(group * (threads >> walk.lane_bits) + (threadIdx.x >> walk.lane_bits), walk.last_row);
    inner = walk.inner.peel(row);
    middle = walk.middle.peel(row);
    frame = row;
  }

  template <class Access = uint4>
  __device__ Access* at(const Operand& x, uint32_t lane) const {
    return reinterpret_cast<Access*>(x.data + lane * sizeof(Access) + frame * x.frame + middle * x.middle +
                                     inner * x.inner);
  }
};

// Loads weights 8 * chunk to 8 * chunk + 7 of a dense array, as fp32.
template <class W>
__device__ inline void load_weights(const uint4* weights, int chunk, float (&to)[8]) {
  static_assert(kIsBf16OrFp16<W> || std::is_same_v<W, fp32>, "weights are bf16, fp16 or fp32");
  if constexpr (sizeof(W) == 2) {
    unpack8<W>(__ldg(weights + chunk), to);
  } else {
    const float4* from = reinterpret_cast<const float4*>(weights) + 2 * chunk;
    const float4 low = __ldg(from);
    const float4 high = __ldg(from + 1);
    const float values[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = values[i];
  }
}

// Defines the kernel NAME_T_W from the template BODY, for activations of type T and weights of type W.
// kResidentThreads, per SM, sets the register budget: left to itself, ptxas saves registers by delaying loads.
#define VDN_KERNEL(NAME, BODY, T, W)                                                  \
  extern "C" __global__ __launch_bounds__(kThreads, kResidentThreads / kThreads) void \
  NAME##_##T##_##W(const Params p) { BODY<T, W>(p); }
#define VDN_KERNELS(NAME, BODY, T) \
  VDN_KERNEL(NAME, BODY, T, bf16)  \
  VDN_KERNEL(NAME, BODY, T, fp16)  \
  VDN_KERNEL(NAME, BODY, T, fp32)
