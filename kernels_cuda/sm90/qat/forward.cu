// The forward of 4-bit attention: bf16, head size 128, a key tile of 128, and q, k and v already quantised.
//
// It runs on the block-sparse schedule with everything selected. A persistent, warp-specialised block owns 128 queries
// of one head at a time: 64 to a consumer warpgroup, with the output and, for training, the high-precision output in
// registers. Shared memory holds their q and a pipeline of keys and values; two steps make one key tile. The tensor
// cores bound it.
// Keys come padded to whole tiles and interleaved (see portable/qat/nvfp4_quantize.cu), so that a lane's 16 scores of
// a row are one NVFP4 group, whose scale needs no shuffle.
#include "nvfp4_weights.cuh"
#include "sm90/block_sparse/pair_kernel.cuh"
#include "sm90/block_sparse/streams.cuh"

constexpr int kStages = 6;
enum StreamedTensor { kKeys, kValues };

struct Params {
  Rows q, out;
  Rows high_precision;  // the output from unquantised weights; null unless training
  Rows lse, row_max;
  float scale;  // not negative
  int keys;     // the number of keys, without padding
};

template <int D>
struct SharedStorage {
  SharedTile<D> queries[kPair];
  PairPipeline<TilePair<D>, kStages> pipeline;
};

// The online softmax of a lane's two rows, with their accumulators. The weights are quantised relative to row_max, so
// it must be the true running maximum, and cannot lag as it does in block_sparse/softmax.cuh.
template <int N, bool kTrains>
struct QuantizedSoftmax {
  const float scale_log2;
  float row_max[2] = {kNoKey, kNoKey};  // scaled, in base 2
  float shift[2] = {};                  // row_max, unless that has been taken out of the scores
  float row_sum[2] = {};                // this lane's share of the quad's sum
  float acc[N] = {};
  float high_precision[kTrains ? N : 1] = {};

  // Raises row_max to a key tile's maximum, given the `group_maxima` of its two steps, and shrinks the sums to match.
  // Then it sets `shift` for the tile's weights.
  __device__ void rescale(float (&scores)[2][32], float (&group_max)[2][2]) {
    float new_max[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      new_max[row] = __fmul_rn(fmaxf(group_max[0][row], group_max[1][row]), scale_log2);
      shift[row] = row_max[row];
    }
    if (!__any_sync(kAllLanes, new_max[0] > row_max[0] || new_max[1] > row_max[1] || is_huge())) return;
    float correction[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      new_max[row] = fmaxf(row_max[row], quad_max(new_max[row]));
      correction[row] = exp2_approx(row_max[row] - new_max[row]);
      shift[row] = row_max[row] = new_max[row];
      row_sum[row] *= correction[row];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      acc[i] *= correction[i / 2 % 2];
      if constexpr (kTrains) high_precision[i] *= correction[i / 2 % 2];
    }
    if (__any_sync(kAllLanes, is_huge())) subtract_row_max(scores, group_max);
  }

  __device__ bool is_huge() const { return fmaxf(fabsf(row_max[0]), fabsf(row_max[1])) >= kMaxFusedShift; }

  // Takes row_max out of the scores themselves, whose products are rounded as it was, and leaves no shift.
  __device__ void subtract_row_max(float (&scores)[2][32], float (&group_max)[2][2]) {
    const float inverse = rcp_approx(scale_log2);
    const auto lower = [&](float& score, int row) { score = (__fmul_rn(score, scale_log2) - row_max[row]) * inverse; };
#pragma unroll
    for (int i = 0; i < 64; ++i) lower(scores[i / 32][i % 32], i / 2 % 2);
#pragma unroll
    for (int i = 0; i < 4; ++i) lower(group_max[i / 2][i % 2], i % 2);
    shift[0] = shift[1] = 0;
  }

  __device__ float weight(float score, int row) const { return exp2_approx(fmaf(score, scale_log2, -shift[row])); }

  // Turns one step's scores into weights, and issues their matmuls with `values`. The caller owns the weights'
  // registers, `quantized` and `unquantized`, because these must outlive the matmuls.
  __device__ void accumulate(const float (&scores)[32], const float (&group_max)[2], uint32_t (&quantized)[16],
                             uint32_t (&unquantized)[16], const SharedTile<2 * N>& values) {
    const __half2 scales = nvfp4::scales(weight(group_max[0], 0) * (1.f / 6), weight(group_max[1], 1) * (1.f / 6));
    const float lifted[2] = {__low2float(scales) * nvfp4::kLift, __high2float(scales) * nvfp4::kLift};
    const float inverse[2] = {nvfp4::inverse(lifted[0]), nvfp4::inverse(lifted[1])};
    const uint32_t lifted_pairs[2] = {pack<bf16>(lifted[0], lifted[0]), pack<bf16>(lifted[1], lifted[1])};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = i % 2;
      const float low = weight(scores[2 * i], row);
      const float high = weight(scores[2 * i + 1], row);
      row_sum[row] += low + high;
      quantized[i] = nvfp4::round(low * inverse[row], high * inverse[row], lifted_pairs[row]);
      if constexpr (kTrains) unquantized[i] = pack<bf16>(low, high);
    }
    wgmma::gemm_nn<bf16>(acc, quantized, values);
    if constexpr (kTrains) wgmma::gemm_nn<bf16>(high_precision, unquantized, values);
  }

  // Stores the lse and row_max as natural logarithms, and the normalised outputs.
  __device__ void epilogue(const Params& p, const LaneRows& at) {
    float inverse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float denominator = quad_sum(row_sum[row]);
      const bool is_writer = at.tokens[row] >= 0 && quad_lane() == 0;
      inverse[row] = __fdividef(1, denominator);
      st_global_if(is_writer, row_start<float, float>(p.lse, at, row), (row_max[row] + __log2f(denominator)) * kLn2);
      st_global_if(is_writer, row_start<float, float>(p.row_max, at, row), row_max[row] * kLn2);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      acc[i] *= inverse[i / 2 % 2];
      if constexpr (kTrains) high_precision[i] *= inverse[i / 2 % 2];
    }
    store_fragment<bf16>(p.out, at, acc);
    if constexpr (kTrains) store_fragment<bf16>(p.high_precision, at, high_precision);
  }
};

// Masks all but a step's first `keys_left` keys, and gives each row's largest score in this lane's NVFP4 group.
__device__ inline void group_maxima(float (&group_max)[2], float (&scores)[32], int keys_left) {
  if (keys_left < 64) {
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = i / 4 * 2 + i % 2 < keys_left - 16 * quad_lane() ? scores[i] : -infinity();
  }
  group_max[0] = scores[0];
  group_max[1] = scores[2];
#pragma unroll
  for (int i = 1; i < 32; ++i) group_max[i / 2 % 2] = fmaxf(group_max[i / 2 % 2], scores[i]);
}

template <int D, bool kTrains, class Pipeline>
__device__ void forward_work_tile(PairConsumer<Pipeline>& consumer, int work_index, SharedStorage<D>& shared,
                                  const Schedule& schedule, const Params& p) {
  // Once all four warps have left the previous work tile, copy q to shared memory.
  const int warpgroup = warp_index() / 4;
  SharedTile<D>& q = shared.queries[warpgroup];
  sync_warpgroup(warpgroup);
  load_tile(q, p.q, LaneRows::of(schedule, work_index));
  fence_proxy_async();
  sync_warpgroup(warpgroup);

  QuantizedSoftmax<D / 2, kTrains> softmax{fmaxf(p.scale * kLog2e, 1e-30f)};
  for (int keys_left = p.keys; consumer.wait_step(); keys_left -= 128) {
    float scores[2][32], group_max[2][2];
    uint32_t quantized[2][16], unquantized[2][16];

    // Issue q · kᵀ for both steps of the key tile.
    const uint32_t first = consumer.current;
    wgmma::gemm_nt<bf16>(scores[0], q, consumer.tile(kKeys));
    consumer.read_info();
    consumer.wait_second_of_pair();
    wgmma::gemm_nt<bf16>(scores[1], q, consumer.tile(kKeys));
    consumer.read_info();

    // Find each step's maxima as its scores arrive, and rescale once for the key tile.
    wgmma::wait_group<1>(scores[0]);
    group_maxima(group_max[0], scores[0], keys_left);
    wgmma::wait_group(scores[1]);
    group_maxima(group_max[1], scores[1], keys_left - 64);
    softmax.rescale(scores, group_max);

    // Add both steps' weights · v. The second step is quantised while the first one's matmuls are in flight.
    softmax.accumulate(scores[0], group_max[0], quantized[0], unquantized[0], consumer.tile(kValues, first));
    consumer.end_basic_block();
    wgmma::fence_operand(scores[1]);
    softmax.accumulate(scores[1], group_max[1], quantized[1], unquantized[1], consumer.tile(kValues));

    // Release both stages when the matmuls end.
    wgmma::wait_group(softmax.acc, softmax.high_precision);
    consumer.release(first);
    consumer.release(consumer.current);
  }
  softmax.epilogue(p, LaneRows::recomputed(schedule, work_index));
}

template <class T, int D, bool kTrains>
__device__ void run_forward(const Streams& streams, const Schedule& schedule, const Params& params) {
  static_assert(kIsBf16<T>, "the weights are rounded on the bits of bf16");
  auto& shared = shared_memory<SharedStorage<D>>();
  const auto consume = [&](auto& consumer, int work_index) {
    forward_work_tile<D, kTrains>(consumer, work_index, shared, schedule, params);
  };
  run_warp_specialized(shared.pipeline, schedule, streams, consume, params.q);
}

template <class T, int D>
__device__ void qat_forward(const Streams& streams, const Schedule& schedule, const Params& params) {
  run_forward<T, D, false>(streams, schedule, params);
}

template <class T, int D>
__device__ void qat_training(const Streams& streams, const Schedule& schedule, const Params& params) {
  run_forward<T, D, true>(streams, schedule, params);
}

TW_SPARSE_KERNEL(qat_forward, bf16, 128)
TW_SPARSE_KERNEL(qat_training, bf16, 128)
