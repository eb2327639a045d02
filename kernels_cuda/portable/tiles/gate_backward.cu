// The gradients of `gate * coarse`, in one pass: d_coarse sums `d_out * gate` over a tile; d_gate is `d_out * coarse`.
//
// A block owns 32 columns (see columns.cuh), keeps their coarse rows and sums in registers, and uses no shared
// memory. Reading d_out and the gate, and writing d_gate, bounds its speed.
#include "columns.cuh"

struct Params {
  Tiles tiles;
  Rows d_out, gate, d_gate;  // the last two may be null
  const float* coarse;       // contiguous [batch, tiles, heads, dim], like d_coarse
  uint4* d_coarse;
  float gate_number;  // stands for a null gate
};

struct Inputs {
  uint4 d_out, gate;
};

template <class T, bool kHasGate>
__device__ void gate_backward(const Params& p) {
  const Column column(p.tiles);
  if (column.index >= p.tiles.columns) return;

  float coarse[8] = {};
  float sum[8] = {};
  if (p.d_gate.data) {
#pragma unroll
    for (int i = 0; i < 8; ++i) coarse[i] = __ldg(p.coarse + 8 * column.index + i);
  }
  const auto load = [&](int token) {
    return Inputs{__ldg(column.at<T>(p.d_out, token)), kHasGate ? __ldg(column.at<T>(p.gate, token)) : uint4{}};
  };
  const auto use = [&](int, int token, const Inputs& loaded) {
    float d_out[8], gate[8], d_gate[8];
    unpack8<T>(loaded.d_out, d_out);
    unpack8<T>(loaded.gate, gate);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      sum[i] += d_out[i] * (kHasGate ? gate[i] : p.gate_number);
      d_gate[i] = d_out[i] * coarse[i];
    }
    if (p.d_gate.data) *column.at<T>(p.d_gate, token) = pack8<T>(d_gate);
  };
  column.for_each_token<kHasGate ? 4 : 8>(__ldg(p.tiles.counts + column.tile), load, use);
  column_sum(sum);
  if (column.lane == 0) p.d_coarse[column.index] = pack8<T>(sum);
}

#define KERNEL(T)                                                                            \
  extern "C" __global__ __launch_bounds__(kThreads) void gate_backward_##T(const Params p) { \
    if (p.gate.data) gate_backward<T, true>(p);                                              \
    else gate_backward<T, false>(p);                                                         \
  }
KERNEL(bf16)
KERNEL(fp16)
