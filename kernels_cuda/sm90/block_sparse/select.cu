// Turns the mask, which says what tiles each tile selects, into Schedule::selected, which says what pieces each group
// selects. The tile scheduler works from the latter.
//
// A warp owns eight groups by 256 pieces of one mask, and uses no shared memory. Where the pieces' tiles are
// scattered, each bit is gathered by itself, so the number of loads bounds its speed. The attention kernels'
// producers have too few warps to hide such loads.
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

// Returns the 32 bits of a mask row from bit `first` on. Those that lie outside the row may be anything.
__device__ uint32_t bits_from(const Schedule& s, const uint32_t* bits, int first) {
  return __funnelshift_r(__ldg(bits + max(first >> 5, 0)), __ldg(bits + min((first >> 5) + 1, s.words - 1)), first);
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

  // A group's quad keeps the union of its rows' bits, two words in each lane. Most words are of one or two runs of
  // consecutive tiles, which each lane shifts out of its own row of the mask. A run's pieces have the same `origin`.
  uint32_t words[2] = {};
  uint32_t scattered = 0;  // a bit for each of the other words
  const uint32_t* own_bits = s.bits + (mask * s.rows + max(row, 0)) * s.words;
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const uint32_t used = __ballot_sync(kAllLanes, tiles[i] >= 0);
    const int origin = tiles[i] - lane;
    const int first = __shfl_sync(kAllLanes, origin, __ffs(used) - 1);
    const int last = __shfl_sync(kAllLanes, origin, 31 - __clz(used));
    const uint32_t in_first = used & __ballot_sync(kAllLanes, origin == first);
    const uint32_t in_last = used & __ballot_sync(kAllLanes, origin == last);
    scattered |= ((in_first | in_last) != used) << i;
    const uint32_t runs = (bits_from(s, own_bits, first) & in_first) | (bits_from(s, own_bits, last) & in_last);
    const uint32_t found = quad_or(row >= 0 ? runs : 0);
    if (quad_lane() == i / 2) words[i % 2] = found;
  }

  // For each distinct row of each group, the whole warp gathers the bits of the other words, runs and all.
  uint32_t owners = scattered ? __ballot_sync(kAllLanes, row >= 0 && !is_repeat) : 0;
  for (; owners; owners &= owners - 1) {
    const int owner = __ffs(owners) - 1;
    const uint32_t* bits = s.bits + (mask * s.rows + __shfl_sync(kAllLanes, row, owner)) * s.words;
    uint32_t loaded[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      loaded[i] = (scattered >> i & 1) && tiles[i] >= 0 ? __ldg(bits + tiles[i] / 32u) : 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint32_t found = __ballot_sync(kAllLanes, loaded[i] >> tiles[i] % 32u & 1);
      if (lane == owner / 4 * 4 + i / 2) words[i % 2] |= found;
    }
  }
  uint32_t* selected = s.selected + (mask * s.launch_groups + position) * s.selected_words + first_word;
  if (position < s.launch_groups) reinterpret_cast<uint2*>(selected)[quad_lane()] = {words[0], words[1]};
}
