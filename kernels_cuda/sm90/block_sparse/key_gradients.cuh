// The body of the kernels that compute dk and dv, over the transposed mask.
//
// Each consumer warpgroup owns 64 keys, with their dk and dv in registers. Shared memory holds their k and v, and a
// ring of q, d_out and the statistics that sparse_dq.cu left. Scores are computed transposed, so that they feed the
// next matmul from registers. A `Tail` ends each step: it gets the weights, with `d_weights` still on its way.
#pragma once
#include "gradients.cuh"
#include "kernel.cuh"

// Mirrors `KeyGradients` in ops/vsa/cubin/attention.py.
struct Params {
  Rows k, v;
  Gradient dk, dv;
  const int* sizes;  // or null. With sizes, tiles are runs of `volume` tokens.
  int volume;
  float scale;
};

template <int D, class Tail>
struct Shared {
  Tile<D> keys[kConsumers], values[kConsumers];
  Ring<D, Tail::kStages, Tail::kStats> ring;
};

// `at` without the keys that lie past their tile's size. They may hold NaN.
__device__ RowPair existing(const Params& p, const Place& at) {
  RowPair rows = at;
  if (p.sizes && at.tile >= 0) {
#pragma unroll
    for (int& token : rows.tokens) token = (token & (p.volume - 1)) < uint32_t(__ldg(p.sizes + at.tile)) ? token : -1;
  }
  return rows;
}

template <class T, int D, class Tail, class Ring>
__device__ void differentiate(Reader<Ring>& reader, int item, Shared<D, Tail>& shared, const Schedule& schedule,
                              const Params& p) {
  const int consumer = warp_index() / 4;
  Tile<D>&k = shared.keys[consumer], &v = shared.values[consumer];
  RowPair real = existing(p, Place::of(schedule, item));
  sync_warpgroup(consumer);
  load_tile(k, p.k, real), load_tile(v, p.v, real);
  fence_async(), sync_warpgroup(consumer);

  const Tail tail(real);
  const float scale = p.scale * kLog2e;
  float dk[D / 2] = {}, dv[D / 2] = {};
  for (; reader.next(); reader.release(reader.at)) {
    float weights[32], d_weights[32], lse[16];
    load_delta(d_weights, reader.stats());
    wgmma::start_scores<T>(weights, k, reader.tile(0));
    wgmma::start_scores<T, true>(d_weights, v, reader.tile(1));
    reader.read_step(), load_lse(lse, reader.stats());
    wgmma::wait<1>(weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] = exp2_approx(weights[i] * scale - lse[i / 4 * 2 + i % 2]);
    reader.hide(weights, 0);
    tail.template add<T>(dk, dv, weights, d_weights, reader);
  }

  const Place at = Place::of(schedule, opaque(item));  // the loop has no registers to keep it in
  if (at.tile < 0) return;
  real = existing(p, at);
#pragma unroll
  for (int i = 0; i < D / 2; ++i)
    if (real.tokens[i / 2 % 2] < 0) dk[i] = dv[i] = 0;
  p.dk.store<T>(dk, p.scale, at), p.dv.store<T>(dv, 1, at);
}

template <class T, int D, class Tail>
__device__ void key_gradients(const Streams& streams, const Schedule& schedule, const Params& params) {
  auto& shared = shared_memory<Shared<D, Tail>>();
  const auto consume = [&](auto& reader, int item) { differentiate<T>(reader, item, shared, schedule, params); };
  run_roles(shared.ring, schedule, streams, consume, params.k, params.v);
}
