// Attention of drafted tokens over a ring of vectors that are both keys and values, rounded as the recurrence says.
//
// A block owns up to 12 tiles of 8 rows of one request. All of the request's keys stay in its registers, 64 channels to
// a warp, and are read once. First the block scores every row tile; shared memory adds up the warps' shares and keeps
// the weights. Then each warp transposes its keys and makes its own channels of the output.
// Reading the keys bounds a small batch; shared memory and the matmuls bound a large one.
#include "keys.cuh"
#include "ordering.cuh"
#include "softmax.cuh"

// Mirrors `SHARES_BYTES` and `WEIGHTS_BYTES` in ops/draft/cubin.py. Shares alternate, so one barrier a tile is enough.
static_assert(2 * sizeof(Shares) == 71680 && sizeof(Weights) == 2432);

constexpr int kMostTiles = 12;  // as many as 99 KB hold

struct Block {
  int batch, first_row, rows, tiles;  // rows: of the request

  __device__ explicit Block(const Params& p) {
    batch = blockIdx.x, first_row = p.parts.peel(batch) * p.block_tiles * kRows, rows = p.tokens * p.heads.value;
    tiles = min(ceil_div(rows - first_row, kRows), p.block_tiles);
  }

  __device__ int row(int tile) const { return first_row + tile * kRows + lane_index() / 4; }

  // Of this lane's channels of its row. Past the last row, of that one.
  __device__ int64_t offset(const Params& p, const Strides& strides, int tile) const {
    int token = min(row(tile), rows - 1);
    const int head = p.heads.peel(token);
    return strides.of(batch, token, head) + first_channel();
  }
};

struct Query {
  Chunk chunks[2];

  __device__ explicit Query(const uint16_t* from) { chunks[0].load(from), chunks[1].load(from + 32); }
};

template <class T>
using Keys = KeyTile<T>[kTail + 1];

template <class T>
__device__ inline void score_run(Shares& shares, const Keys<T>& keys, int run, const Query& query) {
  float scores[2][4] = {};
  keys[2 * run].multiply(scores[0], query.chunks);
  if (run == kRuns) return shares.store_tail(scores[0]);
  keys[2 * run + 1].multiply(scores[1], query.chunks);
  shares.store_run(run, scores[0], scores[1]);
}

// The sums are transposed, as [channels, rows], until they are stored.
template <class T>
__device__ inline void write_tile(uint16_t* out, bool is_wanted, const Keys<T>& values, const Weights& weights) {
  const Factors factors[2] = {weights.factors[2 * quad_lane()], weights.factors[2 * quad_lane() + 1]};
  float sums[kSteps][4] = {};
#pragma unroll
  for (int tile = 0; tile <= kTail; ++tile) {
    uint32_t b[2];
    if (tile == kTail) {
      const uint2 pairs = reinterpret_cast<const uint2*>(weights.tail)[lane_index()];
      b[0] = pairs.x, b[1] = pairs.y;
    } else {
      const uint4 pairs = reinterpret_cast<const uint4*>(weights.runs[tile / 2])[lane_index()];
      b[0] = tile % 2 ? pairs.y : pairs.x, b[1] = tile % 2 ? pairs.w : pairs.z;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (tile && tile % 4 == 0) sums[step][i] *= factors[i % 2].shrinks[tile / 4 - 1];
      mma<T>(sums[step], values[tile].steps[step], b);
    }
  }
#pragma unroll
  for (int chunk = 0; chunk < 2; ++chunk) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* sum = sums[2 * chunk + i / 2] + i % 2 * 2;
      pairs[i] = transpose(pack<T>(factors[0].divide(sum[0]), factors[1].divide(sum[1])));
    }
    if (is_wanted) *reinterpret_cast<uint4*>(out + 32 * chunk) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

// With one row tile, keys are transposed as they arrive. The bits are the same.
template <class T, bool kOneTile>
__device__ void attend(const Params& p) {
  extern __shared__ float4 shared[];
  Shares* shares = reinterpret_cast<Shares*>(shared);
  Weights* weights = reinterpret_cast<Weights*>(shares + 2);
  const Block block(p);
  const int tiles = kOneTile ? 1 : block.tiles, lane = lane_index();
  const uint16_t* first_query = p.q + block.offset(p, p.q_strides, 0);
  int sink_row = block.first_row + lane * kRows + threadIdx.x / kLanes;  // a lane has this warp's sink of one tile
  const float* sink_at = p.sinks + p.heads.peel(sink_row) * p.sink_stride;
  KeyList list(p, block.batch);
  keep_order();
  follow_previous_kernel();

  list.load_request();
  Query query(first_query);
  const float sink = *sink_at;
  keep_order();
  list.open_slot(p);
  LoadedTile loaded[kTail + 1];
#pragma unroll
  for (int tile = 0; tile <= kTail; ++tile) {
    loaded[tile].load(p, list, tile);
    if (tile % 2) list.load_positions(p, tile / 2);
    keep_order();
  }
  Query next = kOneTile ? query : Query(p.q + block.offset(p, p.q_strides, 1));
#pragma unroll
  for (int tile = 2; tile < kMostTiles; tile += 4)
    if (!kOneTile) prefetch_line(p.q + block.offset(p, p.q_strides, min(tile + quad_lane(), tiles - 1)));
  keep_order();

  Keys<T> keys;
  uint32_t visible = list.has_tail(p, lane % 8) << 4;
#pragma unroll
  for (int run = 0; run <= kRuns; ++run) {
    const uint32_t mask = run < kRuns ? list.visible(p, run) : 0;
    if (run == lane / 8) visible |= mask >> lane % 8 * 4 & 15;
    const uint32_t own = run < kRuns ? mask >> lane / 4 * 4 : list.has_tail(p, lane / 4);
    const int end = min(2 * run + 2, kTail + 1);
#pragma unroll
    for (int tile = 2 * run; tile < end; ++tile) keys[tile].take(loaded[tile], own >> tile % 2 * 2);
    score_run(shares[0], keys, run, query);
#pragma unroll
    for (int tile = 2 * run; tile < end; ++tile)
      if (kOneTile) keys[tile].turn();
    keep_order();
  }

  const float sinks = list.is_poisoned ? not_a_number() : sink * kLog2e;
#pragma unroll 1
  for (int tile = 1; tile < tiles; ++tile) {
    query = next, next = Query(p.q + block.offset(p, p.q_strides, min(tile + 1, tiles - 1)));
    __syncthreads();
    RowSoftmax row(shares[~tile & 1], p.scale, visible);
#pragma unroll
    for (int run = 0; run <= kRuns; ++run) {
      if (run == 2) row.weigh(__shfl_sync(kAllLanes, sinks, tile - 1));  // its shuffles hide behind these matmuls
      score_run(shares[tile & 1], keys, run, query);
    }
    row.store<T>(weights[tile - 1]);
  }
  __syncthreads();
  RowSoftmax row(shares[~tiles & 1], p.scale, visible);
  row.weigh(__shfl_sync(kAllLanes, sinks, tiles - 1));
  row.store<T>(weights[tiles - 1]);
#pragma unroll
  for (int tile = 0; tile <= kTail && !kOneTile; ++tile) {
    keys[tile].turn();
    if (tile % 3 == 2) keep_order();  // all at once would spill
  }
  __syncthreads();
#pragma unroll 1
  for (int tile = 0; tile < tiles; ++tile)
    write_tile(p.out + block.offset(p, p.out_strides, tile), block.row(tile) < block.rows, keys, weights[tile]);
}

#define KERNEL(T, tiles, is_one)                                                                           \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void draft_attention_##T##_##tiles(const Params p) { \
    attend<T, is_one>(p);                                                                                  \
  }
KERNEL(bf16, one, true)
KERNEL(bf16, many, false)
KERNEL(fp16, one, true)
KERNEL(fp16, many, false)
