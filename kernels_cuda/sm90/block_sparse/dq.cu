// dq of block-sparse attention. It also leaves each query's statistics for the dk/dv kernels.
//
// A block stays resident and owns 128 queries of one head at a time: 64 to a consumer warpgroup, with q, d_out and dq
// in registers. Shared memory is a ring of key and value tiles. L2 and the tensor cores bound it about equally.
// Two kernels do seven matmuls where one would do five, but one would add dq in fp32 through L2, which is slower
// still and not repeatable.
#include "gradients.cuh"
#include "kernel.cuh"

constexpr int kStages = 7;

// Mirrors `QueryGradient` in ops/vsa/cubin/attention.py.
struct Params {
  Rows q, d_out, out, lse;
  Rows row_max;  // if given, all four statistics are left, else the first two
  Gradient dq;
  float* stats;  // [batch * heads, 64 * groups, 2 or 4]
  float scale;
};

template <class T, int N>
__device__ void row_statistics(float (&lse)[2], float (&delta)[2], const uint32_t (&d_out)[N], const Schedule& schedule,
                               const Params& p, const Place& at) {
  uint32_t out[N];
  load_fragment(out, p.out, at);
  delta[0] = delta[1] = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float2 a = unpack<T>(d_out[i]), b = unpack<T>(out[i]);
    delta[i % 2] += a.x * b.x + a.y * b.y;
  }
  const int width = p.row_max.data ? 4 : 2;
  float* stats = p.stats + int64_t(at.batch * schedule.heads + at.head) * 64 * schedule.groups * width;
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int token = max(at.tokens[row], 0);
    const float natural = *p.lse.at<float>(at.batch, token, at.head);
    const float top = p.row_max.data ? *p.row_max.at<float>(at.batch, token, at.head) : natural;
    const bool is_empty = at.tokens[row] < 0 || natural == -infinity();
    lse[row] = is_empty ? infinity() : natural * kLog2e;  // which gives weights of zero
    delta[row] = quad_sum(delta[row]);
    const Stat mine = Stat(quad_lane());
    const float denominator = exp2_approx((mine == kInverse ? top - natural : natural - top) * kLog2e);
    const float value = mine == kLse ? lse[row] : mine == kMinusDelta ? -delta[row] : denominator;
    store_if(mine < width, &stat(stats, width, at.slot + 8 * row, mine), value);
  }
}

template <class T, int D, class Ring>
__device__ void differentiate(Reader<Ring>& reader, int item, const Schedule& schedule, const Params& p) {
  const Place at = Place::of(schedule, item);
  uint32_t q[D / 4], d_out[D / 4];
  float lse[2], delta[2];
  load_fragment(q, p.q, at), load_fragment(d_out, p.d_out, at);
  row_statistics<T>(lse, delta, d_out, schedule, p, at);
  wgmma::pin(q), wgmma::pin(d_out);

  const float scale = p.scale * kLog2e;
  float dq[D / 2] = {};
  for (; reader.next(); reader.release(reader.at)) {
    float weights[32], d_weights[32];
    uint32_t d_scores[16];
    if constexpr (D == 64) wgmma::keep(q, schedule.work_tiles >> 31), wgmma::keep(d_out, schedule.work_tiles >> 31);
    wgmma::start_scores<T>(weights, q, reader.tile(0));
    wgmma::start_scores<T>(d_weights, d_out, reader.tile(1));
    reader.read_step();
    wgmma::wait<1>(weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] = exp2_approx(weights[i] * scale - lse[i / 2 % 2]);
    reader.hide(weights, 0);
    wgmma::wait(d_weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] *= d_weights[i] - delta[i / 2 % 2];
    pack_fragment<T>(d_scores, weights);
    wgmma::start_sum<T>(dq, d_scores, reader.tile(0));
    wgmma::wait(dq);
  }
  if (at.tile >= 0) p.dq.store<T>(dq, p.scale, at);
}

template <class T, int D>
__device__ void sparse_dq(const Streams& streams, const Schedule& schedule, const Params& params) {
  const auto consume = [&](auto& reader, int item) { differentiate<T, D>(reader, item, schedule, params); };
  run_roles(shared_memory<Ring<D, kStages>>(), schedule, streams, consume, params.q, params.d_out, params.out);
}

TW_SPARSE_KERNELS(sparse_dq)
