// The block-sparse forward on `mma.sync`: FlashAttention-2's loop over a list of selected keys.
//
// A block owns 64 queries, whose q and accumulators stay in registers. The keys that they select stream through shared
// memory with their values. A warp holds 32 queries, so that each `ldmatrix` feeds four `mma`, whose rate bounds it.
#define TW_SHORT_OF_REGISTERS  // see fragments.cuh
#include "block_sparse/forward.cuh"
#include "pipeline.cuh"

enum StreamedTensor { kKeys, kValues };

template <class T, int D, class Config, Extra kExtra = Extra::kNothing>
__device__ void forward(const Streams& streams, const Schedule& schedule, const Params& p) {
  constexpr int kHeld = Config::kHeld;
  constexpr int N = Config::kAtOnce / 2;  // a lane's scores in each quarter
  Pipeline<D, Config, kExtra> pipeline(streams, schedule);

  uint32_t q[kHeld][D / 4];
  OnlineSoftmax softmax[kHeld];
#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    load_queries(q[held], p, pipeline.rows(held));
    softmax[held] = softmax_of(p);
  }

  float acc[kHeld][D / 2] = {};
  pipeline.run([&](const Stage<D>& stage, const uint32_t (&visible)[kHeld], bool is_masked) {
#pragma unroll
    for (int first = 0; first < kStep; first += Config::kAtOnce) {
      // Compute q · kᵀ, on top of any biases.
      float scores[kHeld][N] = {};
#pragma unroll
      for (int i = 0; i < N * (kExtra == Extra::kBiases && is_masked); ++i) {
        const int key = first + i / 4 * 8 + 2 * quad_lane() + i % 2;
        const float bias = softmax[0].in_scores(pipeline.bias());
        scores[0][i] = i % 4 < 2 ? __shfl_sync(kAllLanes, bias, key) : scores[0][i - 2];
        scores[kHeld - 1][i] = scores[0][i];
      }
      gemm_nt<T>(scores, q, stage.tiles[kKeys], first);
#pragma unroll
      for (int held = 0; held < kHeld; ++held)
        if (is_masked) apply_mask(scores[held], visible[held] >> first, -infinity());

      // Run the online softmax. One vote for all quarters lets their exponentials overlap.
      uint32_t packed_weights[kHeld][N / 2];
      float weights[N];
      float2 sums[kHeld];
      float largest_sum = 0;
#pragma unroll
      for (int held = 0; held < kHeld; ++held) {
        sums[held] = softmax[held].try_step(weights, scores[held]);
        largest_sum = fmaxf(largest_sum, fmaxf(sums[held].x, sums[held].y));
        pack_fragment<T>(packed_weights[held], weights);
      }
      if (__builtin_expect(OnlineSoftmax::needs_rescale(largest_sum), false)) {
#pragma unroll
        for (int held = 0; held < kHeld; ++held) {
          sums[held] = softmax[held].redo_step(weights, scores[held], acc[held]);
          pack_fragment<T>(packed_weights[held], weights);
        }
      }
#pragma unroll
      for (int held = 0; held < kHeld; ++held) softmax[held].end_step(sums[held]);

      // Add weights · v.
      gemm_nn<T>(acc, packed_weights, stage.tiles[kValues], first);
    }
  });

#pragma unroll
  for (int held = 0; held < kHeld; ++held) {
    const LaneRows at = pipeline.rows(held);
    if (pipeline.is_poisoned()) softmax[held].poison();
    float lse[2];
    softmax[held].finalize(acc[held], lse);
    if (at.tile >= 0) forward_epilogue<T>(acc[held], lse, p, at);
  }
}

// Looking for summaries slows every step, by 5% on an H100, so calls that have them take kernels of their own.
template <class T, int D, class Config>
__device__ void summarized_forward(const Streams& streams, const Schedule& schedule, const Params& p) {
  forward<T, D, Config, Extra::kBiases>(streams, schedule, p);
}

#define FORWARDS(name, ...)                       \
  TW_PORTABLE_KERNELS(name, forward, __VA_ARGS__) \
  TW_PORTABLE_KERNELS(name##_summarized, summarized_forward, __VA_ARGS__)

FORWARDS(portable_forward, 64, 2, 32, 6)
#if __CUDA_ARCH__ == 1200  // SM120 never launches this kernel, and would spill with two quarters to a warp.
FORWARDS(portable_forward, 128, 1, 32, 2, true)
#else
TW_PORTABLE_KERNELS(portable_forward, forward, 128, 2, 16, 4, __CUDA_ARCH__ == 1000)  // SM100 spills unless it hoists
TW_PORTABLE_KERNELS(portable_forward_summarized, summarized_forward, 128, 2, 16, 4)
#endif
// Where shared memory holds only two blocks, four warps a block keep two on each scheduler.
FORWARDS(portable_forward_narrow, 128, 1, 32, 2, true)
