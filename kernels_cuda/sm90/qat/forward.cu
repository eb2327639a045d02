// The forward of 4-bit attention: bf16, head size 128, a key tile of 128, and q, k and v already quantised.
//
// It runs on the block-sparse schedule with everything selected. A block stays resident and owns 128 queries of one
// head at a time: 64 to a consumer warpgroup, with `out` and, for training, `high_precision` in registers. Shared memory holds
// their q and a ring of keys and values; two steps make one key tile. The tensor cores bound it.
// Keys come padded to whole tiles and interleaved (see nvfp4_quantize.cu), so that a lane's 16 scores of a row are one
// group, and its scale needs no shuffle.
#include "nvfp4_weights.cuh"
#include "sm90/block_sparse/kernel.cuh"

constexpr int kStages = 6;

// Mirrors `Forward` in ops/qat/cubin.py.
struct Params {
  Rows q, out, high_precision, lse, row_max;  // high_precision: null unless training
  float scale;                        // not negative
  int keys;                           // without padding
};

template <int D>
struct Shared {
  Tile<D> queries[kConsumers];
  Ring<D, kStages> ring;
};

// The softmax of a lane's two rows. Unlike in sparse_softmax.cuh, the true running maximum is part of the arithmetic.
template <int N, bool kTrains>
struct Sums {
  const float scale;
  float top[2] = {kNoKey, kNoKey};  // in base 2
  float total[2] = {}, out[N] = {}, high_precision[kTrains ? N : 1] = {};

  __device__ void follow_maximum(const float (&largest)[2][2]) {
    float raised[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) raised[row] = fmaxf(largest[0][row], largest[1][row]) * scale;
    if (!__any_sync(kAllLanes, raised[0] > top[0] || raised[1] > top[1])) return;
    float shrink[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      raised[row] = fmaxf(top[row], quad_max(raised[row]));
      shrink[row] = exp2_approx(top[row] - raised[row]);
      top[row] = raised[row], total[row] *= shrink[row];
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      out[i] *= shrink[i / 2 % 2];
      if constexpr (kTrains) high_precision[i] *= shrink[i / 2 % 2];
    }
  }

  __device__ float weight(float score, int row) const { return exp2_approx(fmaf(score, scale, -top[row])); }

  // Starts adding one step. Its operands must outlive the matmuls.
  __device__ void start(const float (&scores)[32], const float (&largest)[2], uint32_t (&rounded)[16],
                        uint32_t (&plain)[16], const Tile<2 * N>& values) {
    const __half2 scales = nvfp4::scales(weight(largest[0], 0) * (1.f / 6), weight(largest[1], 1) * (1.f / 6));
    const float lifted[2] = {__low2float(scales) * nvfp4::kLift, __high2float(scales) * nvfp4::kLift};
    const float inverse[2] = {nvfp4::inverse(lifted[0]), nvfp4::inverse(lifted[1])};
    const uint32_t pairs[2] = {pack<bf16>(lifted[0], lifted[0]), pack<bf16>(lifted[1], lifted[1])};
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int row = i % 2;
      const float low = weight(scores[2 * i], row), high = weight(scores[2 * i + 1], row);
      total[row] += low + high;
      rounded[i] = nvfp4::round(low * inverse[row], high * inverse[row], pairs[row]);
      if constexpr (kTrains) plain[i] = pack<bf16>(low, high);
    }
    wgmma::start_sum<bf16>(out, rounded, values);
    if constexpr (kTrains) wgmma::start_sum<bf16>(high_precision, plain, values);
  }

  __device__ void store(const Params& p, const Place& at) {
    float inverse[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float denominator = quad_sum(total[row]);
      const bool writes = at.tokens[row] >= 0 && quad_lane() == 0;
      inverse[row] = __fdividef(1, denominator);
      store_if(writes, row_start<float, float>(p.lse, at, row), (top[row] + __log2f(denominator)) * kLn2);
      store_if(writes, row_start<float, float>(p.row_max, at, row), top[row] * kLn2);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      out[i] *= inverse[i / 2 % 2];
      if constexpr (kTrains) high_precision[i] *= inverse[i / 2 % 2];
    }
    store_fragment<bf16>(p.out, at, out);
    if constexpr (kTrains) store_fragment<bf16>(p.high_precision, at, high_precision);
  }
};

// Each row's largest score in this lane's group, after hiding the keys from the step's `left`-th on.
__device__ inline void group_maxima(float (&largest)[2], float (&scores)[32], int left) {
  if (left < 64) {
#pragma unroll
    for (int i = 0; i < 32; ++i) scores[i] = i / 4 * 2 + i % 2 < left - 16 * quad_lane() ? scores[i] : -infinity();
  }
  largest[0] = scores[0], largest[1] = scores[2];
#pragma unroll
  for (int i = 1; i < 32; ++i) largest[i / 2 % 2] = fmaxf(largest[i / 2 % 2], scores[i]);
}

template <int D, bool kTrains, class Ring>
__device__ void attend(Reader<Ring>& reader, int item, Shared<D>& shared, const Schedule& schedule, const Params& p) {
  const int consumer = warp_index() / 4;
  Tile<D>& q = shared.queries[consumer];
  sync_warpgroup(consumer);
  load_tile(q, p.q, Place::of(schedule, item));
  fence_async(), sync_warpgroup(consumer);

  Sums<D / 2, kTrains> sums{fmaxf(p.scale * kLog2e, 1e-30f)};
  for (int left = p.keys; reader.next(); left -= 128) {
    float scores[2][32], largest[2][2];
    uint32_t rounded[2][16], plain[2][16];
    const uint32_t first = reader.at;
    wgmma::start_scores<bf16>(scores[0], q, reader.tile(0));
    reader.read_step(), reader.next_of_pair();
    wgmma::start_scores<bf16>(scores[1], q, reader.tile(0));
    reader.read_step();
    wgmma::wait<1>(scores[0]);
    group_maxima(largest[0], scores[0], left);
    wgmma::wait(scores[1]);
    group_maxima(largest[1], scores[1], left - 64);
    sums.follow_maximum(largest);
    sums.start(scores[0], largest[0], rounded[0], plain[0], reader.tile(1, first));
    reader.keep_order(), wgmma::pin(scores[1]);
    sums.start(scores[1], largest[1], rounded[1], plain[1], reader.tile(1));
    wgmma::wait(sums.out, sums.high_precision);
    reader.release(first), reader.release(reader.at);
  }
  sums.store(p, Place::of(schedule, opaque(item)));
}

template <class T, int D, bool kTrains>
__device__ void run(const Streams& streams, const Schedule& schedule, const Params& params) {
  auto& shared = shared_memory<Shared<D>>();
  const auto consume = [&](auto& reader, int item) { attend<D, kTrains>(reader, item, shared, schedule, params); };
  run_roles(shared.ring, schedule, streams, consume, params.q);
}

template <class T, int D>
__device__ void qat_forward(const Streams& streams, const Schedule& schedule, const Params& params) {
  run<T, D, false>(streams, schedule, params);
}

template <class T, int D>
__device__ void qat_training(const Streams& streams, const Schedule& schedule, const Params& params) {
  run<T, D, true>(streams, schedule, params);
}

TW_SPARSE_KERNEL(qat_forward, bf16, 128)
TW_SPARSE_KERNEL(qat_training, bf16, 128)
