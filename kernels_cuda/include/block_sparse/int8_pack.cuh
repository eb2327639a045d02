// The pack pass: it quantises keys and values into the PackedGroups of block_sparse/int8.cuh, in two launches.
//
// The first finds the amax of each channel of v, and sums a sample of the keys. Softmax ignores what all keys have in
// common, and subtracting the sample's mean removes most of that. The second launch packs. Both gather rows through a
// table of tokens, so any order of the keys costs the same.
//
// A block owns one of a head's `parts`, and each of its warps a stretch of that part's quarters. Shared memory holds
// only statistics. Memory bandwidth bounds both kernels.
#pragma once
#include "block_sparse/int8.cuh"
#include "indices.cuh"
#include "mma.cuh"

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kLanes;

struct Params {
  Rows k[2], v[2];      // the second of each holds the summaries, which fill the first `summary_quarters`
  const int* tokens;    // [batch or 1, heads or 1, slots]: each slot's token, or -1
  const int* tiles;     // [slots / 16]: each quarter's tile, or -1
  const int* sizes;     // the tiles' sizes if only the GPU knows them, or null
  const int* choosers;  // [masks, tile_count]: how many query tiles select each tile, or null if all do
  float* partials;      // [batch, heads, parts] of Statistics
  void* groups;         // PackedGroup [batch, heads, slots / 64]
  void* channels;       // PackedChannels [batch, heads]
  int heads, parts, slots;  // each head has `parts` blocks
  int summary_quarters;
  int tokens_batch, tokens_head, mask_batch, mask_head, tile_count, volume;
};

// What the first launch finds in some of a head's quarters.
template <int D>
struct Statistics {
  float key_sums[D], value_maxima[D], sampled_keys;
};

// One channel of several Statistics, merged. Thread i merges channel i.
struct Merged {
  float key_sum, value_max, sampled_keys;
};

template <int D>
__device__ Merged merge(const Statistics<D>* parts, int count) {
  Merged all = {};
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    all.key_sum += parts[i].key_sums[threadIdx.x];
    all.value_max = max_nan(all.value_max, parts[i].value_maxima[threadIdx.x]);
    all.sampled_keys += parts[i].sampled_keys;
  }
  return all;
}

// The quarters that a warp owns: those from `first` up to `end`, in one head.
struct Stretch {
  int batch, head, first, end;

  __device__ explicit Stretch(const Params& p) {
    const int length = ceil_div(p.slots / 16, p.parts * kWarps);
    batch = blockIdx.x / p.parts / p.heads;
    head = blockIdx.x / p.parts % p.heads;
    first = (blockIdx.x % p.parts * kWarps + warp_index()) * length;
    end = min(first + length, p.slots / 16);
  }

  // Returns this lane's two keys in a quarter. A key that is padding, is hidden, lies past its tile's size or is in a
  // tile that no query selects gets the token -1, and is never read.
  __device__ RowPair keys(const Params& p, int quarter) const {
    if (quarter >= end) return {batch, head, {-1, -1}};
    const int* tokens = p.tokens + int64_t(batch) * p.tokens_batch + head * p.tokens_head;
    const int slot = 16 * quarter + lane_index() / 4;
    RowPair at = {batch, head, {__ldg(tokens + slot), __ldg(tokens + slot + 8)}};
    const int tile = max(__ldg(p.tiles + quarter), 0);
    uint32_t size = p.sizes ? __ldg(p.sizes + tile) : p.volume;
    if (p.choosers && !__ldg(p.choosers + int64_t(batch * p.mask_batch + head * p.mask_head) * p.tile_count + tile))
      size = 0;
#pragma unroll
    for (int& token : at.tokens)
      if (size > p.volume || (token & (p.volume - 1)) >= size) token = -1;
    return at;
  }
};

// Returns a bit for each of a quarter's 16 keys that exists.
__device__ uint32_t existing_keys(const RowPair& at) {
  const int row = lane_index() / 4;
  return __reduce_or_sync(kAllLanes, (at.tokens[0] >= 0) << row | (at.tokens[1] >= 0) << (row + 8));
}

template <int D>
__device__ PackedChannels<D>& channels_of(const Params& p) {
  return static_cast<PackedChannels<D>*>(p.channels)[blockIdx.x / p.parts];
}

// Returns the first channel of one of this lane's chunks, as `load_chunks` numbers them.
__device__ int first_channel(int chunk) { return chunk / 2 * 32 + quad_lane() * 8; }

template <class T, int D>
__device__ void find_statistics(const Params& p) {
  __shared__ Statistics<D> of_warps[kWarps];
  Statistics<D>& own = of_warps[warp_index()];
  const Stretch stretch(p);

  // Sum the keys of the stretch's first quarter that has any.
  RowPair at = stretch.keys(p, stretch.first);
  int quarter = stretch.first;
  while (quarter < stretch.end && !existing_keys(at)) at = stretch.keys(p, ++quarter);
  Fp32Rows<D> keys;
  keys.template load<T>(p.k[quarter < p.summary_quarters], at);
  const int sampled = __popc(existing_keys(at));
  if (lane_index() == 0) own.sampled_keys = sampled;
#pragma unroll
  for (int i = 0; i < D / 4; ++i) {
    float sum = keys.chunks[i / 8 * 2][i % 8] + keys.chunks[i / 8 * 2 + 1][i % 8];
#pragma unroll
    for (int distance = 4; distance < kLanes; distance *= 2) sum += __shfl_xor_sync(kAllLanes, sum, distance);
    if (lane_index() < 4) own.key_sums[first_channel(i / 8 * 2) + i % 8] = sum;
  }

  // Find each channel's amax in v. Magnitudes compare as their bits do, with NaN above all.
  uint32_t maxima[D / 32][4] = {};
  for (; quarter < stretch.end; at = stretch.keys(p, ++quarter)) {
    uint4 chunks[D / 16];
    load_chunks(chunks, p.v[quarter < p.summary_quarters], at);
#pragma unroll
    for (int i = 0; i < D / 4; ++i) {
      uint32_t& pair = maxima[i / 8][i % 4];
      pair = __vmaxu2(pair, reinterpret_cast<uint32_t*>(chunks)[i] & 0x7fff7fff);
    }
  }
#pragma unroll
  for (int i = 0; i < D / 8; ++i) {
    uint32_t pair = maxima[i / 4][i % 4];
#pragma unroll
    for (int distance = 4; distance < kLanes; distance *= 2)
      pair = __vmaxu2(pair, __shfl_xor_sync(kAllLanes, pair, distance));
    float* to = own.value_maxima + first_channel(i / 4 * 2) + i % 4 * 2;
    if (lane_index() < 4) {
      to[0] = unpack<T>(pair).x;
      to[1] = unpack<T>(pair).y;
    }
  }

  // Merge the warps' statistics into the block's.
  __syncthreads();
  if (threadIdx.x >= D) return;
  const Merged merged = merge(of_warps, kWarps);
  Statistics<D>& partial = reinterpret_cast<Statistics<D>*>(p.partials)[blockIdx.x];
  partial.key_sums[threadIdx.x] = merged.key_sum;
  partial.value_maxima[threadIdx.x] = merged.value_max;
  if (threadIdx.x == 0) partial.sampled_keys = merged.sampled_keys;
  if (threadIdx.x == 0 && blockIdx.x % p.parts == 0) channels_of<D>(p).poison = 0;
}

// Multiplies each summary's value by as large a whole number as its bytes have room for: see int8.cuh. Returns the
// boosts of this lane's four keys, as bytes. `pairs` are the transposed values: a lane holds channels 8 i + lane / 4.
template <class T, class Values, int N>
__device__ uint32_t boost(uint32_t (&pairs)[N], const float* factors) {
  uint32_t bytes = 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float amax[2] = {};
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float2 two = unpack<T>(pairs[2 * i + half]);
      amax[0] = fmaxf(amax[0], fabsf(two.x) * factors[8 * i + lane_index() / 4]);
      amax[1] = fmaxf(amax[1], fabsf(two.y) * factors[8 * i + lane_index() / 4]);
    }
    float boosts[2];
#pragma unroll
    for (int key = 0; key < 2; ++key) {
      // The largest byte stays free, since the rounding to T may go up.
      const float room = (Values::kLargest - 1) * rcp_approx(lanes_max_nan<4, kLanes>(amax[key]));
      boosts[key] = fmaxf(fminf(floorf(room), Values::kMostBoost), 1);
      bytes |= uint32_t(boosts[key]) << 8 * (2 * half + key);
    }
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float2 two = unpack<T>(pairs[2 * i + half]);
      pairs[2 * i + half] = pack<T>(two.x * boosts[0], two.y * boosts[1]);
    }
  }
  return bytes;
}

// `Values` is the chip's 8-bit format for v. It has
//   kLargest, kOne  its largest number, and the byte that stands for 1;
//   kMostBoost      the largest boost of a summary, or 1 if the format needs none;
//   pack            which rounds four numbers, times a factor, to bytes.
template <class T, int D, class Values>
__device__ void pack_groups(const Params& p) {
  __shared__ __align__(16) float key_means[D], value_factors[D];
  const Stretch stretch(p);
  const int64_t head = blockIdx.x / p.parts;
  RowPair at = stretch.keys(p, stretch.first);

  // Every block merges its head's statistics for itself, in the same order.
  if (threadIdx.x < D) {
    const Merged merged = merge(reinterpret_cast<const Statistics<D>*>(p.partials) + head * p.parts, p.parts);
    const float scale = merged.value_max * (1 / Values::kLargest);
    key_means[threadIdx.x] = merged.key_sum * rcp_approx(fmaxf(merged.sampled_keys, 1));
    value_factors[threadIdx.x] = rcp_approx(fmaxf(scale, 0x1p-126f));
    if (blockIdx.x % p.parts == 0) {
      channels_of<D>(p).key_means[threadIdx.x] = key_means[threadIdx.x];
      channels_of<D>(p).value_scales[threadIdx.x] = scale;
    }
  }
  __syncthreads();

  for (int quarter = stretch.first; quarter < stretch.end; ++quarter) {
    PackedGroup<D>& group = static_cast<PackedGroup<D>*>(p.groups)[head * (p.slots / 64) + quarter / 4];

    // Load the values and the keys. A key that does not exist repeats the quarter's highest token.
    const int last = __reduce_max_sync(kAllLanes, max(at.tokens[0], at.tokens[1]));
    const auto or_last = [&](int token) { return token < 0 ? last : token; };
    uint4 value_chunks[D / 16];
    Fp32Rows<D> keys;
    const bool holds_summaries = quarter < p.summary_quarters;
    load_chunks(value_chunks, p.v[holds_summaries], at);
    keys.template load<T>(p.k[holds_summaries], {at.batch, at.head, {or_last(at.tokens[0]), or_last(at.tokens[1])}});
    const RowPair next = stretch.keys(p, quarter + 1);

    // Centre the keys, and round all 16 on one scale.
    keys.for_each([&](float& x, int, int channel) { x -= key_means[channel]; });
    const float amax = lanes_max_nan<1, kLanes>(max_nan(keys.amax(0), keys.amax(1)));
    const float key_scale = max_nan(amax * (1.f / 127), kLeastScale);
    if (!(key_scale < infinity())) channels_of<D>(p).poison = not_a_number();
    uint32_t words[D / 8];
    keys.quantize_rows(words, {rcp_approx(key_scale), rcp_approx(key_scale)});
#pragma unroll
    for (int i = 0; i < D / 8; ++i) group.keys[quarter % 4].halves[i % 2][i / 2].words[lane_index()] = words[i];

    // Transpose the values, which leaves a lane four keys of one channel, and round them.
    auto& values = group.values[quarter % 4];
    uint32_t pairs[D / 4];
    fragment_of_chunks(pairs, value_chunks);
#pragma unroll
    for (uint32_t& pair : pairs) pair = movmatrix_trans(pair);
    uint32_t ones = Values::kOne * 0x01010101;
    if (Values::kMostBoost > 1 && holds_summaries) ones = boost<T, Values>(pairs, value_factors);
#pragma unroll
    for (int i = 0; i < D / 8; ++i) {
      const float2 low = unpack<T>(pairs[2 * i]);
      const float2 high = unpack<T>(pairs[2 * i + 1]);
      const float four[4] = {low.x, low.y, high.x, high.y};
      values.channels[i].words[lane_index()] = Values::pack(four, value_factors[8 * i + lane_index() / 4]);
    }

    // Write the tail: in even rows a one for each key that exists, in row 1 the keys' scale, and NaN in the rest.
    const uint32_t exists = existing_keys(at) >> 2 * quad_lane();
    ones &= 255 * (exists & 1 | (exists & 2) << 7 | (exists & 0x100) << 8 | (exists & 0x200) << 15);
    const float scale = lane_index() / 4 == 1 && last >= 0 ? key_scale : not_a_number();
    values.tail.words[lane_index()] = lane_index() / 4 % 2 ? __float_as_uint(scale) : ones;
    at = next;
  }
}

// Defines the entry points NAME_statistics_T_D and NAME_pack_T_D, for the attention kernel NAME.
#define TW_PACK_KERNEL(name, Values, T, D)                                               \
  extern "C" __global__ __launch_bounds__(kThreads, 2) void name##_statistics_##T##_##D( \
      const __grid_constant__ Params p) {                                                \
    find_statistics<T, D>(p);                                                            \
  }                                                                                      \
  extern "C" __global__ __launch_bounds__(kThreads, 2) void name##_pack_##T##_##D(       \
      const __grid_constant__ Params p) {                                                \
    pack_groups<T, D, Values>(p);                                                        \
  }
#define TW_PACK_KERNELS(name, Values)     \
  TW_PACK_KERNEL(name, Values, bf16, 64)  \
  TW_PACK_KERNEL(name, Values, bf16, 128) \
  TW_PACK_KERNEL(name, Values, fp16, 64)  \
  TW_PACK_KERNEL(name, Values, fp16, 128)
