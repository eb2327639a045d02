// Turns the mask, which says what tiles each tile selects, into Schedule::selected, which says what pieces each group
// selects. The tile scheduler works from the latter.
//
// A warp owns eight groups by 256 pieces of one mask, and uses no shared memory. Each bit is gathered by itself, so
// the number of loads bounds its speed. The attention kernels' producers have too few warps to hide such loads.
#include "block_sparse/schedule.cuh"
#include "indices.cuh"

constexpr int kGroups = kLanes / 4;
constexpr int kWords = 8;

// Returns the piece's tile, or -1 if the piece is not in use. With `sizes`, the table lists each 64 rows both as a
// whole and as quarters. The whole is used if the tile fills it, and otherwise the quarters that hold any token.
__device__ int tile_of(const Schedule& s, int piece) {
  const int listed = min(piece, s.piece_count - 1);
  const int tile = __ldg(s.piece_tiles + listed);
  bool is_used = piece == listed;
  if (s.sizes) {
    const int rank = __ldg(&s.pieces[listed].rank);
    const int size = min(uint32_t(__ldg(s.sizes + tile)), s.volume);
    const bool is_whole = piece < s.wholes;
    const bool is_full = size > (rank | 63);
    is_used &= (is_whole == is_full) & (size > rank);
  }
  return is_used ? tile : -1;
}

extern "C" __global__ __launch_bounds__(128) void sparse_select(const Schedule schedule) {
  const Schedule& s = schedule;
  const int lane = lane_index();
  int64_t mask = warp_in_grid();
  const int first_word = kWords * peel(mask, s.selected_words / kWords);
  const int first_position = kGroups * peel(mask, ceil_div(s.launch_groups, kGroups));
  if (mask >= s.masks) return;

  // Each quad looks after one group, and each of its lanes names the mask row of one of that group's warps.
  const int position = first_position + lane / 4;
  const int row = position < s.launch_groups ? __ldg(s.tiles + 4 * s.group(mask, position) + quad_lane()) : -1;
  const bool is_repeat = (__shfl_up_sync(kAllLanes, row, 1) == row) & (quad_lane() != 0);

  // Each lane also looks up the tile of one piece in each word.
  int tiles[kWords];
#pragma unroll
  for (int i = 0; i < kWords; ++i) tiles[i] = tile_of(s, (first_word + i) * kLanes + lane);

  // For each distinct row of each group, the whole warp gathers the pieces' bits. The group's quad keeps their union,
  // two words in each lane.
  uint32_t words[2] = {};
  for (uint32_t owners = __ballot_sync(kAllLanes, row >= 0 && !is_repeat); owners; owners &= owners - 1) {
    const int owner = __ffs(owners) - 1;
    const uint32_t* bits = s.bits + (mask * s.rows + __shfl_sync(kAllLanes, row, owner)) * s.words;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t word = __ldg(bits + max(tiles[i], 0) / 32u);
      const uint32_t found = __ballot_sync(kAllLanes, (tiles[i] >= 0) & (word >> tiles[i] % 32u));
      if (lane == owner / 4 * 4 + i / 2) words[i % 2] |= found;
    }
  }
  uint32_t* selected = s.selected + (mask * s.launch_groups + position) * s.selected_words + first_word;
  if (position < s.launch_groups) reinterpret_cast<uint2*>(selected)[quad_lane()] = {words[0], words[1]};
}
