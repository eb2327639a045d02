// Turns each ordinary query and key into 16 bytes of features, and fills the tables of slots in the tokens' own order.
//
// A warp owns 128 slots of one head, keeps the head's basis in registers, and uses no shared memory. Neighbouring warps
// take neighbouring heads, whose rows lie side by side. Reading q and k once bounds its speed.
#include "fragments.cuh"
#include "indices.cuh"
#include "mma.cuh"
#include "ordering.cuh"
#include "side.cuh"

constexpr int kWarpSlots = 2 * kBlock;

// The queries or the keys, with their results.
struct Projected {
  Side side;
  Slots slots;
  int* tables[2];      // [batch, heads, slots]: split.cu goes back and forth between them
  uint32_t* features;  // [batch, heads, tokens, 4]
  int64_t warps;       // how many warps work on this side
};

struct Params {
  Projected queries, keys;
  const void* bases;  // see basis.cu; null if no side has two blocks to split, and then only the tables are filled
};

// Returns the token that a slot starts with, or -1 if it is empty or its token is hidden.
__device__ int token_in(const Projected& p, int batch, int slot) {
  const Side& side = p.side;
  const uint32_t exact = slot - p.slots.first_exact;
  const uint32_t ordinary = slot - p.slots.first_ordinary;
  int token = -1;
  if (exact < side.prefix + side.suffix) token = exact < side.prefix ? exact : exact + side.ordinary_tokens();
  if (ordinary < side.ordinary_tokens()) token = side.prefix + ordinary;
  return token >= 0 && side.is_visible(batch, token) ? token : -1;
}

// Rounds to an unsigned byte. NaN gives 0.
__device__ uint32_t to_byte(float x) { return min(__float2uint_rn(x), 255); }

template <class T, int D>
__device__ void project(const Params& params) {
  griddepcontrol_launch_and_wait();

  // Find this warp's slots. The queries' warps come first.
  const bool is_keys = warp_in_grid() >= params.queries.warps;
  const Projected& p = is_keys ? params.keys : params.queries;
  int64_t batch = warp_in_grid() - (is_keys ? params.queries.warps : 0);
  if (batch >= p.warps) return;
  const int head = peel(batch, p.side.heads);
  const int first_slot = kWarpSlots * peel(batch, p.slots.count / kWarpSlots);
  const int64_t table = batch * p.side.heads + head;

  // Fill both tables, and keep the ordinary tokens.
  int tokens[kWarpSlots / kLanes];
#pragma unroll
  for (int i = 0; i < kWarpSlots / kLanes; ++i) {
    const int slot = first_slot + i * kLanes + lane_index();
    const int token = token_in(p, batch, slot);
    p.tables[0][table * p.slots.count + slot] = p.tables[1][table * p.slots.count + slot] = token;
    tokens[i] = slot >= p.slots.first_ordinary ? token : -1;
  }
  if (!params.bases) return;

  // Load the basis as a B operand. A dot product may take its terms in any order, so chunks serve as they lie.
  const int kv_heads = params.keys.side.heads;
  const int64_t kv_head = batch * kv_heads + head / (p.side.heads / kv_heads);
  const Basis<D>& basis = static_cast<const Basis<D>*>(params.bases)[2 * kv_head + is_keys];
  uint4 directions[2][D / 32];
  float offsets[2][2];
#pragma unroll
  for (int n = 0; n < 2; ++n) {
#pragma unroll
    for (int i = 0; i < D / 32; ++i) directions[n][i] = basis.directions[8 * n + lane_index() / 4][4 * i + quad_lane()];
#pragma unroll
    for (int i = 0; i < 2; ++i) offsets[n][i] = basis.offsets[8 * n + 2 * quad_lane() + i];
  }

  // Project 16 tokens at a time. A lane ends with four features of each of its two rows.
#pragma unroll
  for (int quarter = 0; quarter < kWarpSlots / 16; ++quarter) {
    RowPair at = {int(batch), head};
#pragma unroll
    for (int row = 0; row < 2; ++row)
      at.tokens[row] = __shfl_sync(kAllLanes, tokens[quarter / 2], quarter % 2 * 16 + row * 8 + lane_index() / 4);
    uint4 chunks[D / 16];
    load_chunks(chunks, p.side.x, at);
    uint32_t words[2] = {};
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      float acc[4] = {offsets[n][0], offsets[n][1], offsets[n][0], offsets[n][1]};
#pragma unroll
      for (int i = 0; i < D / 32; ++i) {
        const uint4 upper = chunks[2 * i];
        const uint4 lower = chunks[2 * i + 1];
        mma<T>(acc, {upper.x, lower.x, upper.y, lower.y}, {directions[n][i].x, directions[n][i].y});
        mma<T>(acc, {upper.z, lower.z, upper.w, lower.w}, {directions[n][i].z, directions[n][i].w});
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) words[i / 2] |= to_byte(acc[i]) << 8 * (2 * n + i % 2);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row)
      if (at.tokens[row] >= 0) p.features[(table * p.side.tokens + at.tokens[row]) * 4 + quad_lane()] = words[row];
  }
}

#define KERNEL(T, D)                                                                                                 \
  extern "C" __global__ __launch_bounds__(128, 4) void regroup_project_##T##_##D(const __grid_constant__ Params p) { \
    project<T, D>(p);                                                                                                \
  }
KERNEL(bf16, 64)
KERNEL(bf16, 128)
KERNEL(fp16, 64)
KERNEL(fp16, 128)
