// Attention of drafted tokens over a ring buffer of vectors that are both keys and values.
//
// A block owns up to 12 tiles of 8 rows of one request. All of the request's keys stay in its registers, 64 channels to
// a warp, and are read once. First the block scores every row tile; shared memory adds up the warps' partial scores and
// keeps the probabilities. Then each warp transposes its keys into values and computes its own channels of the output.
// Reading the keys bounds a small batch; shared memory and the matmuls bound a large one.
#include "keys.cuh"
#include "ordering.cuh"
#include "softmax.cuh"

// Shared memory is two PartialScores, which alternate so that one barrier a row tile is enough, and a Probs for each
// row tile. The host sizes it by these numbers.
static_assert(2 * sizeof(PartialScores) == 71680 && sizeof(Probs) == 2432);

constexpr int kMaxRowTiles = 12;  // as many as 99 KiB hold

// A warp's channels of one row tile, as B operands.
struct Query {
  Chunk chunks[2];

  __device__ explicit Query(const uint16_t* from) {
    chunks[0].ld_global(from);
    chunks[1].ld_global(from + 32);
  }
};

template <class T>
using Keys = KeyTile<T>[kTailTile + 1];

// S^T = K Q^T over this warp's channels, for one run of keys. Run kRuns is the tail.
template <class T>
__device__ inline void score_run(PartialScores& partial, const Keys<T>& keys, int run, const Query& query) {
  float scores[2][4] = {};
  keys[2 * run].gemm_qk(scores[0], query.chunks);
  if (run == kRuns) return partial.store_tail(scores[0]);
  keys[2 * run + 1].gemm_qk(scores[1], query.chunks);
  partial.store_run(run, scores[0], scores[1]);
}

// Computes this warp's channels of a row tile's output, and stores them if this lane's row exists.
template <class T>
__device__ inline void write_output(uint16_t* out, bool row_exists, const Keys<T>& values, const Probs& probs) {
  // acc = V^T P^T, as [channels, rows]. It is rescaled where a group of the online softmax starts.
  const RowStats stats[2] = {probs.stats[2 * quad_lane()], probs.stats[2 * quad_lane() + 1]};
  float acc[kSteps][4] = {};
#pragma unroll
  for (int tile = 0; tile <= kTailTile; ++tile) {
    uint32_t b[2];
    if (tile == kTailTile) {
      const uint2 pairs = reinterpret_cast<const uint2*>(probs.tail)[lane_index()];
      b[0] = pairs.x;
      b[1] = pairs.y;
    } else {
      const uint4 pairs = reinterpret_cast<const uint4*>(probs.runs[tile / 2])[lane_index()];
      b[0] = tile % 2 ? pairs.y : pairs.x;
      b[1] = tile % 2 ? pairs.w : pairs.z;
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (tile && tile % 4 == 0) acc[step][i] *= stats[i % 2].rescale[tile / 4 - 1];
      mma<T>(acc[step], values[tile].fragments[step], b);
    }
  }

  // Normalise, transpose to [rows, channels], and store.
#pragma unroll
  for (int chunk = 0; chunk < 2; ++chunk) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* rows = acc[2 * chunk + i / 2] + i % 2 * 2;
      pairs[i] = movmatrix_trans(pack<T>(stats[0].normalise(rows[0]), stats[1].normalise(rows[1])));
    }
    if (row_exists) *reinterpret_cast<uint4*>(out + 32 * chunk) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

// With kOneTile, the keys are transposed as they arrive. The result has the same bits.
template <class T, bool kOneTile>
__device__ void draft_attention(const Params& p) {
  // Compute addresses while the previous kernel still runs. Lane i has the sink of this warp's row in row tile i.
  extern __shared__ float4 shared[];
  PartialScores* partial = reinterpret_cast<PartialScores*>(shared);
  Probs* probs = reinterpret_cast<Probs*>(partial + 2);
  const WorkTile work(p);
  const int row_tiles = kOneTile ? 1 : work.row_tiles;
  const int lane = lane_index();
  const uint16_t* first_query = p.q + work.offset(p, p.q_strides, 0);
  int sink_row = work.first_row + lane * kRows + threadIdx.x / kLanes;
  const float* sink_address = p.sinks + p.heads.peel(sink_row) * p.sink_stride;
  KeyList list(p, work.batch);
  pmevent_fence();
  griddepcontrol_launch_and_wait();

  // The first round trip to memory loads all that does not depend on the request's slot.
  list.load_request();
  Query query(first_query);
  const float sink = *sink_address;
  pmevent_fence();

  // The second loads every key and position, and the second Q. The later Qs are prefetched into L2.
  list.open_slot(p);
  LoadedTile loaded[kTailTile + 1];
#pragma unroll
  for (int tile = 0; tile <= kTailTile; ++tile) {
    loaded[tile].load(p, list, tile);
    if (tile % 2) list.load_positions(p, tile / 2);
    pmevent_fence();
  }
  Query next_query = kOneTile ? query : Query(p.q + work.offset(p, p.q_strides, 1));
#pragma unroll
  for (int row_tile = 2; row_tile < kMaxRowTiles; row_tile += 4)
    if (!kOneTile) prefetch_line(p.q + work.offset(p, p.q_strides, min(row_tile + quad_lane(), row_tiles - 1)));
  pmevent_fence();

  // As each run of keys arrives, zero its masked keys and score the first row tile. `visible` collects the mask of the
  // five keys that this lane has in RowSoftmax.
  Keys<T> keys;
  uint32_t visible = list.has_tail(p, lane % 8) << 4;
#pragma unroll
  for (int run = 0; run <= kRuns; ++run) {
    const uint32_t run_mask = run < kRuns ? list.visible(p, run) : 0;
    if (run == lane / 8) visible |= run_mask >> lane % 8 * 4 & 15;
    const uint32_t quad_mask = run < kRuns ? run_mask >> lane / 4 * 4 : list.has_tail(p, lane / 4);
    const int end = min(2 * run + 2, kTailTile + 1);
#pragma unroll
    for (int tile = 2 * run; tile < end; ++tile) keys[tile].set_masked(loaded[tile], quad_mask >> tile % 2 * 2);
    score_run(partial[0], keys, run, query);
#pragma unroll
    for (int tile = 2 * run; tile < end; ++tile)
      if (kOneTile) keys[tile].transpose();
    pmevent_fence();
  }

  // Main loop: the scores of one row tile overlap the softmax of the one before.
  const float sinks = list.is_poisoned ? not_a_number() : sink * kLog2e;
#pragma unroll 1
  for (int row_tile = 1; row_tile < row_tiles; ++row_tile) {
    // Load Q one row tile ahead.
    query = next_query;
    next_query = Query(p.q + work.offset(p, p.q_strides, min(row_tile + 1, row_tiles - 1)));

    // Wait for every warp's partial scores of the previous row tile, and find its maxima.
    __syncthreads();
    RowSoftmax softmax(partial[~row_tile & 1], p.scale, visible);

    // Score this row tile. The softmax's shuffles hide behind the matmuls.
#pragma unroll
    for (int run = 0; run <= kRuns; ++run) {
      if (run == 2) softmax.exponentiate(__shfl_sync(kAllLanes, sinks, row_tile - 1));
      score_run(partial[row_tile & 1], keys, run, query);
    }
    softmax.store<T>(probs[row_tile - 1]);
  }

  // Finish the softmax of the last row tile.
  __syncthreads();
  RowSoftmax softmax(partial[~row_tiles & 1], p.scale, visible);
  softmax.exponentiate(__shfl_sync(kAllLanes, sinks, row_tiles - 1));
  softmax.store<T>(probs[row_tiles - 1]);

  // Transpose the keys into values, three tiles at a time: all at once would spill.
#pragma unroll
  for (int tile = 0; tile <= kTailTile && !kOneTile; ++tile) {
    keys[tile].transpose();
    if (tile % 3 == 2) pmevent_fence();
  }

  // Wait for every row's probabilities. Then O = P V for each row tile.
  __syncthreads();
#pragma unroll 1
  for (int row_tile = 0; row_tile < row_tiles; ++row_tile) {
    uint16_t* out = p.out + work.offset(p, p.out_strides, row_tile);
    write_output(out, work.row(row_tile) < work.request_rows, keys, probs[row_tile]);
  }
}

#define KERNEL(T, tiles, is_one)                                                                            \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void draft_attention_##T##_##tiles(const Params p) { \
    draft_attention<T, is_one>(p);                                                                          \
  }
KERNEL(bf16, one, true)
KERNEL(bf16, many, false)
KERNEL(fp16, one, true)
KERNEL(fp16, many, false)
