// Block-sparse attention, straight from raster order, plus the gated coarse row.
//
// A block stays resident and takes one item after another. Each consumer warpgroup holds 64 queries and their output
// in registers. Shared memory is a ring of key and value tiles, which the producer warpgroup fills by TMA.
// A tile that serves only 64 queries is bound by L2, so speed comes from fetching less: no padding, and a tile that
// several consumers select only once. While one consumer does its softmax, another has the tensor cores.
#include "softmax.cuh"
#include "sparse_producer.cuh"

#ifndef CONSUMERS
#define CONSUMERS 2
#endif
#ifndef STAGES
#define STAGES 7
#endif
constexpr int kConsumers = CONSUMERS, kStages = STAGES;

// Mirrors `Forward` in ops/vsa/cubin/attention.py. `gate`, `coarse` and `bare` may be null.
struct Params {
  Rows q, out, lse, gate, coarse, bare;
  float scale, gate_number;
  int is_bare_fp32;
};

template <int D>
struct Shared {
#ifdef QS
  Tile<D> q[kConsumers];
#endif
  Ring<D, kStages, kConsumers> ring;
};

template <class T, int N>
__device__ void add_gated(float (&out)[N], const Params& p, const Place& at) {
  uint32_t gate[N / 2];
  if (p.gate.data) load_fragment(gate, p.gate, at);
  const float2* coarse = reinterpret_cast<const float2*>(p.coarse.at<float>(at.batch, at.tile, at.head)) + quad_lane();
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const float2 weight = p.gate.data ? unpack<T>(gate[i]) : float2{p.gate_number, p.gate_number};
    const float2 term = __ldg(coarse + i / 2 * 4);
    out[2 * i] += weight.x * term.x, out[2 * i + 1] += weight.y * term.y;
  }
}

template <class T, int D, class Ring>
__device__ void attend(Reader<Ring>& reader, const Schedule& schedule, const Params& p) {
  const int item = reader.item;
  Place at = Place::of<kConsumers>(schedule, item);
  // The softmax needs a positive scale, so its sign goes into q.
  const float scale = fmaxf(fabsf(p.scale) * kLog2e, 1e-30f);
#ifdef QS
  Tile<D>& q = shared_memory<Shared<D>>().q[warp_index() / 4];
  sync_warpgroup(warp_index() / 4);
  load_tile(q, p.q, at);
  fence_async(), sync_warpgroup(warp_index() / 4);
#else
  uint32_t q[D / 4];
  load_fragment(q, p.q, at);
#pragma unroll
  for (uint32_t& pair : q) pair ^= p.scale < 0 ? 0x80008000u : 0;
  wgmma::pin(q);
#endif

  float out[D / 2] = {};
  Softmax softmax;
  for (; reader.next(); reader.release()) {
    float scores[32];
    uint32_t weights[16];
    wgmma::start_scores<T>(scores, q, reader.tile(0));
    wgmma::wait(scores);
    reader.hide(scores, -infinity());
    softmax.update(scores, out, scale);
    pack_fragment<T>(weights, scores);
    wgmma::start_sum<T>(out, weights, reader.tile(1));
    wgmma::wait(out);
  }
  if (kConsumers > 2) at = Place::of<kConsumers>(schedule, opaque(item));
  if (at.tile < 0) return;

  float lse[2];
  softmax.finish(out, lse);
#pragma unroll
  for (int row = 0; row < 2; ++row)
    if (at.tokens[row] >= 0 && quad_lane() == 0) *p.lse.at<float>(at.batch, at.tokens[row], at.head) = lse[row];
  if (p.is_bare_fp32) store_fragment_fp32(p.bare, at, out);
  else if (p.bare.data) store_fragment<T>(p.bare, at, out);
  if (p.coarse.data) add_gated<T>(out, p, at);
  store_fragment<T>(p.out, at, out);
}

template <class T, int D>
__device__ void sparse_forward(const Streams& streams, const Schedule& schedule, const Params& params) {
  auto& ring = shared_memory<Shared<D>>().ring;
  run_roles(ring, schedule, streams, [&] {
    for (Reader reader(ring); reader.item >= 0;) attend<T, D>(reader, schedule, params);
  });
}

TW_SPARSE_KERNELS(sparse_forward, (kConsumers + 1) * kWarpgroup)
