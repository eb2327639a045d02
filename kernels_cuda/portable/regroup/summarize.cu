// The mean of each ordinary block of regrouped queries, keys and values, and each key block's size and radius.
//
// The 16-bit attention kernels stream whole blocks, so for them it also copies k and v into the order of their slots.
// A warp owns one block of one tensor, and uses no shared memory. Gathering the rows bounds its speed, so every lane
// keeps eight 16-byte loads in flight.
#include "fragments.cuh"
#include "indices.cuh"
#include "ordering.cuh"
#include "side.cuh"

constexpr int kLoadsInFlight = 8;

// The keys, the values or the queries, with their results.
struct Summarized {
  Rows x;
  Rows means;  // a row for each summary
  Rows copy;   // a row for each slot, with a head's rows side by side, or null
  int* table;  // [batch, heads, slots]
  Slots slots;
  int heads, blocks;  // `blocks` counts a head's ordinary blocks
  int summaries;      // the rows of `means`: `blocks`, or more, which then stand for empty blocks
  int64_t warps;      // how many warps work on this tensor
};

// The keys' table has a slot for each summary, before `first_exact`. It gets its own number, or -1 for an empty block.
struct Params {
  Summarized tensors[3];  // keys, values, queries
  float* radii;           // [batch, heads, summaries]: the root mean square distance of a block's keys from their mean
  // Hidden keys leave the same slots empty in every head, so these two have no heads.
  float* log_sizes;  // [batch, slots]: for each summary, the natural logarithm of its block's size
  int* copied;       // [batch, slots]: each slot's own number, or -1 if it is empty
};

template <class T, int D>
__device__ void summarize(const Params& params) {
  constexpr int kRowsAtOnce = kLanes / (D / 8);
  griddepcontrol_launch_and_wait();

  // Find this warp's tensor, head and block.
  int64_t batch = warp_in_grid();
  int tensor = 0;
  for (; tensor < 2 && batch >= params.tensors[tensor].warps; ++tensor) batch -= params.tensors[tensor].warps;
  const Summarized& p = params.tensors[tensor];
  if (batch >= p.warps) return;
  const int exact_blocks = (p.slots.first_ordinary - p.slots.first_exact) / kBlock;
  const int head = peel(batch, p.heads);
  const int block = peel(batch, exact_blocks + p.summaries) - exact_blocks;  // negative for a prefix or a suffix

  // Each lane looks up two slots.
  int* table = p.table + (batch * p.heads + head) * p.slots.count;
  const int first_slot = p.slots.first_ordinary + kBlock * block;
  const bool has_slots = block < p.blocks;
  const int2 tokens = has_slots ? reinterpret_cast<const int2*>(table + first_slot)[lane_index()] : int2{-1, -1};
  const int size = __reduce_add_sync(kAllLanes, (tokens.x >= 0) + (tokens.y >= 0));

  // Gather, copy and add up the rows. Each is divided before it is added, so that the sum cannot overflow.
  const int chunk = lane_index() % (D / 8);
  const auto chunk_of = [&](const Rows& x, int row) {
    return reinterpret_cast<uint4*>(x.at<T>(batch, row, head)) + chunk;
  };
  const uint4* from = chunk_of(p.x, 0);
  const int64_t token_chunks = p.x.strides.token / 8;
  uint4* copy = p.copy.data ? chunk_of(p.copy, first_slot) : nullptr;
  float mean[8] = {};
  float squares = 0;
  const float inverse_size = 1.f / max(size, 1);
#pragma unroll 1
  for (int first = 0; first < (has_slots ? kBlock : 0); first += kLoadsInFlight * kRowsAtOnce) {
    const auto row = [&](int i) { return first + 2 * (i / 2 * kRowsAtOnce + lane_index() / (D / 8)) + i % 2; };
    uint4 loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int token = __shfl_sync(kAllLanes, i % 2 ? tokens.y : tokens.x, row(i) / 2);
      loaded[i] = ld_global_or_zeros(from + token * token_chunks, token);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      st_global_if(copy != nullptr, copy + row(i) * (D / 8), loaded[i]);
      float values[8];
      unpack8<T>(loaded[i], values);
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        mean[j] = fmaf(values[j], inverse_size, mean[j]);
        squares = fmaf(values[j], values[j], squares);
      }
    }
  }

  // Add up the lanes that hold the same channels, and store the mean.
#pragma unroll
  for (int distance = D / 8; distance < kLanes; distance *= 2)
#pragma unroll
    for (float& x : mean) x += __shfl_xor_sync(kAllLanes, x, distance);
  if (block >= 0 && lane_index() < D / 8) *chunk_of(p.means, block) = pack8<T>(mean);

  // Only keys have a radius. Its square is the mean square less the squared mean. Each channel's mean is in
  // kRowsAtOnce lanes, so each subtracts its share.
  if (tensor > 0) return;
  float variance = squares * inverse_size;
#pragma unroll
  for (float x : mean) variance = fmaf(x, x * (-1.f / kRowsAtOnce), variance);
  const float radius = sqrtf(fmaxf(warp_sum(variance), 0));

  // Store the radius and the summary's slot. The warps of head 0 also fill the tables that all heads share.
  const int summary = size ? block : -1;
  if (block >= 0 && lane_index() == 0) {
    table[block] = summary;
    params.radii[(batch * p.heads + head) * p.summaries + block] = radius;
  }
  if (head > 0) return;
  const int64_t sample = batch * p.slots.count;
  if (block >= 0 && lane_index() == 0) {
    params.log_sizes[sample + block] = logf(size);
    params.copied[sample + block] = summary;
  }
  const int slot = first_slot + 2 * lane_index();
  if (has_slots)
    *reinterpret_cast<int2*>(params.copied + sample + slot) = {tokens.x < 0 ? -1 : slot, tokens.y < 0 ? -1 : slot + 1};
}

#define KERNEL(T, D)                                                                                                   \
  extern "C" __global__ __launch_bounds__(128, 5) void regroup_summarize_##T##_##D(const __grid_constant__ Params p) { \
    summarize<T, D>(p);                                                                                                \
  }
KERNEL(bf16, 64)
KERNEL(bf16, 128)
KERNEL(fp16, 64)
KERNEL(fp16, 128)
