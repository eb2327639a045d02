// Block-sparse attention, straight from raster order, plus the gated coarse row.
//
// A block stays resident and owns 128 queries of one head at a time: 64 to a consumer warpgroup, with q and the output
// in registers. Shared memory is a ring of key and value tiles, which the producer warpgroup fills by TMA.
// L2 and the chip's power limit bound it, so speed comes from fetching less: no padding, and a tile that
// both consumers select only once. A step's softmax runs while the tensor cores add the step before it.
#include "kernel.cuh"
#include "softmax.cuh"

constexpr int kStages = 7;

// Mirrors `Forward` in ops/vsa/cubin/attention.py. `gate`, `coarse` and `ungated` may be null.
struct Params {
  Rows q, out, lse, gate, coarse, ungated;
  float scale, gate_number;
  int is_ungated_fp32;
};

template <class T, int N>
__device__ void add_gated(float (&out)[N], const Params& p, const Place& at) {
  uint32_t gate[N / 2] = {};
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
__device__ void attend(Reader<Ring>& reader, int item, const Schedule& schedule, const Params& p) {
  // The softmax needs a positive scale, so its sign goes into q.
  uint32_t q[D / 4];
  load_fragment(q, p.q, Place::of(schedule, item));
#pragma unroll
  for (uint32_t& pair : q) pair ^= p.scale < 0 ? 0x80008000u : 0;
  wgmma::pin(q);
  Softmax softmax(fmaxf(fabsf(p.scale) * kLog2e, 1e-30f));

  float out[D / 2] = {};
  while (reader.next()) {
    float scores[32], weights[32];
    uint32_t rounded[16];
    wgmma::start_scores<T>(scores, q, reader.tile(0));
    reader.read_step();
    wgmma::wait(scores);
    reader.hide(scores, -infinity());
    softmax.weigh(weights, scores, out, [] {});
    pack_fragment<T>(rounded, weights);
    uint32_t before = reader.at;
    for (; reader.next_if_near(); before = reader.at) {
      wgmma::start_scores<T>(scores, q, reader.tile(0));
      wgmma::start_sum<T>(out, rounded, reader.tile(1, before));
      reader.read_step();
      wgmma::wait<1>(scores);
      reader.hide(scores, -infinity());
      softmax.weigh(weights, scores, out, [&] { wgmma::wait(out); });
      wgmma::wait(out, rounded);
      reader.release(before);
      pack_fragment<T>(rounded, weights);
    }
    wgmma::start_sum<T>(out, rounded, reader.tile(1, before));
    wgmma::wait(out);
    reader.release(before);
  }

  const Place at = Place::of(schedule, opaque(item));
  if (at.tile < 0) return;
  float lse[2];
  softmax.finish(out, lse);
#pragma unroll
  for (int row = 0; row < 2; ++row)
    store_if(at.tokens[row] >= 0 && quad_lane() == 0, row_start<float, float>(p.lse, at, row), lse[row]);
  if (p.is_ungated_fp32) store_fragment_fp32(p.ungated, at, out);
  else if (p.ungated.data) store_fragment<T>(p.ungated, at, out);
  if (p.coarse.data) add_gated<T>(out, p, at);
  store_fragment<T>(p.out, at, out);
}

template <class T, int D>
__device__ void sparse_forward(const Streams& streams, const Schedule& schedule, const Params& params) {
  const auto consume = [&](auto& reader, int item) { attend<T, D>(reader, item, schedule, params); };
  run_roles(shared_memory<Ring<D, kStages>>(), schedule, streams, consume, params.q, params.gate);
}

TW_SPARSE_KERNELS(sparse_forward)
