// The block-sparse forward on INT8 `mma.sync`, for both q · kᵀ and weights · v.
//
// A block owns 64 queries, 16 to a warp, which it quantises into registers. Any four listed quarters make a step. Each
// warp copies one of them from the packed keys and values into one of two stages, while all compute the step before.
// A block takes 37 KiB. Every warp reads the whole step, so shared memory's bandwidth bounds it, with `mma.sync`.
#define TW_SHORT_OF_REGISTERS  // see fragments.cuh
#include "block_sparse/int8_softmax.cuh"
#include "list.cuh"
#include "mma.cuh"
#include "ordering.cuh"

__device__ inline half2 ex2_approx_f16x2(half2 pair) {
  asm("ex2.approx.f16x2 %0, %0;" : "+r"(reinterpret_cast<uint32_t&>(pair)));
  return pair;
}

// Weights are unsigned bytes. The largest is a little below 255, so that fp16 holds its logarithm exactly.
struct Uint8Weights {
  static constexpr float kLargest = 254.617f;
  static constexpr float kLog2Largest = 7.9921875f;

  static __device__ half2 of(half2 exponents) {
    const half2 logs = __hfma2(exponents, __float2half2_rn(1 / kOctave), __float2half2_rn(kLog2Largest));
    return __hmul2_sat(ex2_approx_f16x2(logs), __float2half2_rn(kByteUnit));
  }
};

struct Streams {
  Packed packed;
};

// One warp starts the copy of a struct. A predicate, and no branch, stops the lanes past its end.
template <class Part>
__device__ void cp_async_struct(Part& to, const Part& from) {
  const uint32_t address = __cvta_generic_to_shared(reinterpret_cast<uint4*>(&to) + lane_index());
  const uint4* source = reinterpret_cast<const uint4*>(&from) + lane_index();
#pragma unroll
  for (int chunk = 0; chunk < sizeof(Part) / 16; chunk += kLanes)
    asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16;}"
                 ::"r"(address + 16 * chunk), "l"(source + chunk), "r"(int(chunk + lane_index() < sizeof(Part) / 16))
                 : "memory");
}

// Returns the address that this lane gives `ldmatrix`, for four core matrices that lie `stride` bytes apart.
__device__ uint32_t lane_address(const void* first, int stride) {
  uint32_t address = __cvta_generic_to_shared(first) + lane_index() / 8 * stride + lane_index() % 8 * 16;
  asm("" : "+r"(address));  // or each offset from it would cost an addition
  return address;
}

// Gives a [16 x 8] fragment of a · bᵀ as floats. b is a row of core matrices, from a `lane_address` on.
// The sums start from the bits of 1.5 * 2^23, so that one subtraction converts them: on SM80, `cvt` is much slower.
template <bool kIsUnsigned, int K>
__device__ void gemm_int8(float* result, const uint32_t (&a)[K], uint32_t address) {
  constexpr float kBias = 0x1.8p23f;
  const uint32_t bias = __float_as_uint(kBias);
  uint32_t sums[4] = {bias, bias, bias, bias};
#pragma unroll
  for (int k = 0; k < K / 8; ++k) {
    uint32_t b[4];
    ldmatrix(b, address + 4 * k * sizeof(CoreMatrix));
    mma_int8<kIsUnsigned>(sums, a + 8 * k, b, sums);
    mma_int8<kIsUnsigned>(sums, a + 8 * k + 4, b + 2, sums);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) result[i] = __uint_as_float(sums[i]) - kBias;
}

template <bool kValue>
struct Flag {
  static constexpr bool value = kValue;
};

// Returns the biases of a group of summaries as `scale_scores` takes them. They undo each summary's boost, which is
// its byte among the ones: see int8.cuh.
template <int D, class List>
__device__ half2 biases_of(const PackedGroup<D>& stage, const Schedule& s, const List& list, int group) {
  const float2 biases = SummaryBiases(s, list.work.batch, list.work.head, list.group).of_group(s, group);
  const uint32_t boosts = stage.values[lane_index() / 8].tail.words[quad_lane()] >> lane_index() / 4 % 2 * 16;
  return exponents_of({biases.x - __logf(boosts & 255), biases.y - __logf(boosts >> 8 & 255)});
}

template <class T, int D, class Config>
__device__ void forward(const Streams& streams, const Schedule& s, const Params& p) {
  __shared__ QuarterList<Config::kThreads, 0, 8> list;
  __shared__ PackedGroup<D> stages[2];
  __shared__ const PackedGroup<D>* groups;  // the head's packed groups; in registers this pointer would spill
  list.init(s);
  if (threadIdx.x == 0) groups = streams.packed.groups_of<D>(list.work.batch, list.work.streamed_head(s));
  __syncthreads();
  const int warp = warp_index();

  Int8Softmax<D, Uint8Weights> softmax;
  uint32_t q[D / 8];
  const LaneRows queries = LaneRows::of(s, list.work, list.group, warp);
  softmax.template load_queries<T>(q, streams.packed.channels_of<D>(s, queries), p, queries);

  // Starts the copy of this warp's quarter of a step. For a filler it copies the head's first quarter.
  const auto fetch = [&](int step) {
    const uint32_t quarter = list.entries[4 * step + warp].first_slot() / kQuarter;
    const PackedGroup<D>& group = groups[quarter / 4];
    cp_async_struct(stages[step % 2u].keys[warp], group.keys[quarter % 4]);
    cp_async_struct(stages[step % 2u].values[warp], group.values[quarter % 4]);
  };

  // The main loop's body. The type of `has_biases` tells whether the step's keys are summaries.
  const auto take_step = [&](int step, auto has_biases) {
    // Wait for this step. Past the barrier every warp has left the step before, so start the next one in its stage.
    cp_async_wait_all();
    __syncthreads();
    fetch(step + 1);
    const PackedGroup<D>& stage = stages[step % 2u];

    // Compute q · kᵀ.
    float scores[32];
    const uint32_t keys = lane_address(stage.keys, sizeof(CoreMatrix));
#pragma unroll
    for (int i = 0; i < 8; ++i) gemm_int8<false>(scores + 4 * i, q, keys + i * 8 * D);

    // Mask the quarters that the warp does not select.
    uint32_t key_scales[4];
    const bool is_selected = list.entries[4 * step + lane_index() / 8].selectors() >> warp & 1;
    ldmatrix(key_scales, __cvta_generic_to_shared(&stage) + stage.key_scales() + (is_selected ? 0 : stage.kToMasked));

    // Run the online softmax, for which each step is a round.
    uint32_t weights[8];
    half2 exponents[16], biases;
    if constexpr (has_biases.value) biases = biases_of(stage, s, list, list.entries[4 * step].first_slot() / 64);
    softmax.template scale_scores<true, has_biases.value>(exponents, scores, key_scales, biases);
    softmax.rescale();
    softmax.quantize_weights(weights, exponents);

    // Add weights · v, eight channels at a time. Without the fences ptxas loads too far ahead, and spills.
    const uint32_t values = lane_address(stage.values, sizeof(stage.values[0]));
#pragma unroll
    for (int i = 0; i <= D / 8; ++i) {
      if (i % 6 == 5) pmevent_fence();
      float product[4];
      gemm_int8<true>(product, weights, values + i * sizeof(CoreMatrix));
      softmax.add_product(i, product);
    }
  };

  // Take each list's summaries and then its other steps, in two copies of the loop. A filler ends the list.
  for (int scanned = 0; scanned < s.piece_count / 4;) {
    list.scan(s, scanned);
    fetch(0);
    int step = 0;
    const auto is_listed = [&](uint32_t end_slot) {
      const Listed entry = list.entries[4 * step];
      return __any_sync(kAllLanes, entry.selectors() && entry.first_slot() < end_slot);
    };
#pragma unroll 1
    for (; is_listed(64 * s.summary_groups); ++step) take_step(step, Flag<true>());
#pragma unroll 1
    for (; is_listed(~0u); ++step) take_step(step, Flag<false>());
    cp_async_wait_all();
  }

  const LaneRows at = LaneRows::of(s, list.work, list.group, warp);
  if (list.is_poisoned) softmax.poison();
  if (at.tile >= 0) softmax.template epilogue<T>(streams.packed.channels_of<D>(s, at), p, at);
}

TW_PORTABLE_KERNELS(portable_int8_forward, forward, 64, 1, 64, 3)
TW_PORTABLE_KERNELS(portable_int8_forward, forward, 128, 1, 64, __CUDA_ARCH__ < 1000 ? 3 : 2)
