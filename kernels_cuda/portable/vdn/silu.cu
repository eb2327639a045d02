// silu, and then optionally each row scaled to unit length.
//
// A block owns consecutive rows (see walk.cuh). A thread has eight channels of kRows of them, and loads them all before
// it uses the first. It uses no shared memory; one read and one write of the tensor bound its speed.
#include "activation.cuh"
#include "walk.cuh"

constexpr int kThreads = 256;
constexpr int kRows = 2;  // of a thread

struct Params {
  Operand x, out;
  Walk walk;
  int l2norm;
};

template <class T, bool kL2norm>
__device__ void silu_rows(const Params& p) {
  const uint32_t lane = p.walk.lane();
  RowCoord rows[kRows];
  uint4 loaded[kRows];
  // Issue every load.
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    rows[i] = RowCoord(p.walk, blockIdx.x * kRows + i, kThreads);
    loaded[i] = __ldg(rows[i].at(p.x, lane));
  }

  // Activate and store each row.
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float x[8];
    unpack8<T>(loaded[i], x);
    activate(x, kL2norm, p.walk.lanes());
    uint4* to = rows[i].at(p.out, lane);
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
