// How the VDN stages find their rows. A row is one head of one token, and lies across adjacent threads.
#pragma once
#include "indices.cuh"
#include "numbers.cuh"

// Numbers the rows of [frames, middle, inner, dim] tensors. Whether tokens or heads are the inner axis is the
// launcher's choice. Mirrors `Walk` in ops/vdn/stages/cubin.py, as `Operand` does its namesake.
struct Walk {
  Divisor middle, inner;
  uint32_t last_row;  // below 2^31
  int lane_bits;      // a row lies across 2^lane_bits threads

  __device__ int lanes() const { return 1 << lane_bits; }
  __device__ uint32_t lane() const { return threadIdx.x & (lanes() - 1); }
};

// Strides are unsigned and count bytes: that takes fewer instructions an address than `Rows` does.
struct Operand {
  char* data;
  uint64_t frame, middle, inner;
};

// One row. Threads beyond the last row repeat it and store the same bits, so that nothing needs a guard.
struct Place {
  uint32_t frame, middle, inner;

  Place() = default;

  // This thread's row in a group of as many rows as `threads` threads cover at once.
  __device__ Place(const Walk& walk, uint32_t group, int threads) {
    int row = min(group * (threads >> walk.lane_bits) + (threadIdx.x >> walk.lane_bits), walk.last_row);
    inner = walk.inner.peel(row), middle = walk.middle.peel(row), frame = row;
  }

  template <class Access = uint4>
  __device__ Access* in(const Operand& x, uint32_t lane) const {
    return reinterpret_cast<Access*>(x.data + lane * sizeof(Access) + frame * x.frame + middle * x.middle +
                                     inner * x.inner);
  }
};

// Eight of a dense run of weights, as fp32.
template <class W>
__device__ inline void load_weights(const uint4* run, int eighth, float (&to)[8]) {
  if constexpr (sizeof(W) == 2) {
    unpack8<W>(__ldg(run + eighth), to);
  } else {
    const float4* from = reinterpret_cast<const float4*>(run) + 2 * eighth;
    const float4 a = __ldg(from), b = __ldg(from + 1);
    to[0] = a.x, to[1] = a.y, to[2] = a.z, to[3] = a.w, to[4] = b.x, to[5] = b.y, to[6] = b.z, to[7] = b.w;
  }
}

// Kernels NAME_T_W from the template BODY, for activations of type T and weights of type W. kResidentThreads, on one
// multiprocessor, sets the register budget: left to itself, ptxas saves registers by delaying loads.
#define VDN_KERNEL(NAME, BODY, T, W)                                                  \
  extern "C" __global__ __launch_bounds__(kThreads, kResidentThreads / kThreads) void \
  NAME##_##T##_##W(const Params p) { BODY<T, W>(p); }
#define VDN_KERNELS(NAME, BODY, T) \
  VDN_KERNEL(NAME, BODY, T, bf16) VDN_KERNEL(NAME, BODY, T, fp16) VDN_KERNEL(NAME, BODY, T, fp32)
