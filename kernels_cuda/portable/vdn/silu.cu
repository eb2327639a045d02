// silu, and then optionally each row scaled to unit length.
//
// A block owns consecutive rows of the walk (see vdn_rows.cuh). A thread has eight channels of kRows of them, and
// loads them all before it uses the first. No shared memory; one read and one write of the tensor bound its speed.
#include "activation.cuh"
#include "walk.cuh"

constexpr int kThreads = 256, kRows = 2;

// Mirrors `SiluParams` in ops/vdn/stages/cubin.py.
struct Params {
  Operand x, out;
  Walk walk;
  int l2norm;
};

template <class T, bool kL2norm>
__device__ void silu_rows(const Params& p) {
  const uint32_t lane = p.walk.lane();
  Place places[kRows];
  uint4 loaded[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    places[i] = Place(p.walk, blockIdx.x * kRows + i, kThreads);
    loaded[i] = __ldg(places[i].in(p.x, lane));
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float x[8];
    unpack8<T>(loaded[i], x);
    activate(x, kL2norm, p.walk.lanes());
    uint4* to = places[i].in(p.out, lane);
    *to = pack8<T>(x);
  }
}

#define KERNEL(T)                                                                       \
  extern "C" __global__ __launch_bounds__(kThreads) void vdn_silu_##T(const Params p) { \
    if (p.l2norm) silu_rows<T, true>(p);                                                \
    else silu_rows<T, false>(p);                                                        \
  }
KERNEL(bf16)
KERNEL(fp16)
