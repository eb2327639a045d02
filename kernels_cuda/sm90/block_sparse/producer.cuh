// The producer warpgroup of the block-sparse kernels: it takes items, and fills the ring with their steps.
//
// Its four warps fetch every fourth step each, since one warp cannot issue the 16 copies of four quarters in time.
#pragma once
#include "loads.cuh"
#include "plan.cuh"

template <class Ring>
class Producer {
 public:
  __device__ Producer(Ring& ring, const Schedule& schedule, const Streams& streams)
      : ring_(ring), s_(schedule), streams_(streams) {}

  template <class... Still>
  __device__ void run(const Still&... still) {
    for (int index = blockIdx.x; index < s_.work_tiles; index = take_item()) {
      const Item item(s_, index);
      Plan plan(s_, item);
      prefetch(item, still...);
      for (int first = 0; first < s_.piece_count; first += Plan::kWindow) {
        const int steps = plan.open(first);
        sync_warpgroup(kConsumers);  // all have read `ring_.item`, and have published the window before
        if (warp() == 0) publish(-1, {links(plan, -1, steps), 0, {uint32_t(index)}}, kBoth, 0, lane_index() == 0);
        for (int step = warp(); step < steps; step += 32) fetch_eight(item, plan, step, steps);
        position_ = (position_ + 1 + steps) % (2 * Ring::kStages);
      }
    }
    if (warp() == 0) publish(-1, {0, 0, {~0u}}, kBoth, 0, lane_index() == 0);
  }

 private:
  Ring& ring_;
  const Schedule& s_;
  const Streams& streams_;
  uint32_t position_ = 0;  // of the window's header, in two laps of the ring

  static __device__ int warp() { return warp_index() % 4; }

  __device__ int take_item() {
    if (threadIdx.x % kWarpgroup == 0) ring_.item = gridDim.x + atomicInc(s_.counter, s_.work_tiles - 1);
    sync_warpgroup(kConsumers);
    return uniform(ring_.item);
  }

  // Both consumers' links from this step of the window, in the first lane of each quad.
  __device__ uint32_t links(const Plan& plan, int step, int steps) const {
    const Plan::Successor next = plan.successor(step + 1, lane_index() % 2);
    uint32_t link = Link::to((position_ + 1 + next.step) % Ring::kStages, next.audience);
    if (next.step == steps) link |= plan.is_last() ? Link::kNextItem : Link::kHeader;
    else if (next.step - step < Ring::kStages - 2) link |= Link::kNear;
    return link | __shfl_down_sync(kAllLanes, link, 1) << 16;
  }

  // Waits until the stage of this step of the window is free, and returns it.
  __device__ int publish(int index, const Step& step, int audience, int bytes, bool is_writer) {
    const uint32_t position = position_ + 1 + index, stage = position % Ring::kStages;
    ring_.empty[stage].wait(position / Ring::kStages % 2 ^ 1);
    if (is_writer) ring_.steps[stage] = step, ring_.full[stage][audience].arrive_expecting(bytes);
    __syncwarp();
    return stage;
  }

  // The consumers are still some steps from this item. Their first loads then find its rows in L2.
  template <class... Still>
  __device__ void prefetch(const Item& item, const Still&... still) const {
    const int slot = threadIdx.x % kWarpgroup, token = __ldg(s_.tokens + 64 * item.group(s_, slot / 64) + slot % 64);
    const auto fetch_row = [&](const Rows& x) {
#pragma unroll
      for (int channel = 0; channel < Ring::D; channel += 64)
        if (x.data && token >= 0) prefetch_line(x.at<uint16_t>(item.batch, token, item.head) + channel);
    };
    (fetch_row(still), ...);
  }

  // Quad i of the warp looks after step first + 4 * i, and each of its lanes after one quarter.
  __device__ void fetch_eight(const Item& item, const Plan& plan, int first, int steps) {
    const int mine = first + lane_index() / 4 * 4, quarter = quad_lane();
    Step step = {links(plan, min(mine, steps - 1), steps)};
    const Plan::Choice choice = plan.choose(min(mine, steps - 1), quarter);
    Piece piece = s_.pieces[choice.piece];
    step.chosen = plan.selectors(choice, piece.tile) << quarter;
    if (s_.sizes) {
      const int size = __ldg(s_.sizes + piece.tile);
      if (uint32_t(size) > s_.volume) step.links |= Link::kPoisoned * 0x10001, piece.rows = 0;
      else piece.w = min(size - piece.rank - 16, 0), piece.rows = 0xffff << -piece.w & 0xffff;
    }
    step.chosen |= __shfl_xor_sync(kAllLanes, step.chosen, 1);
    step.chosen |= __shfl_xor_sync(kAllLanes, step.chosen, 2);
    step.rows[0] = piece.rows | __shfl_down_sync(kAllLanes, piece.rows, 1) << 16;
    step.rows[1] = __shfl_down_sync(kAllLanes, step.rows[0], 2);

    constexpr int kBytes = sizeof(ring_.tiles[0]) + 64 * Ring::kStats * sizeof(float);
#pragma unroll 1
    for (int index = first; index < min(first + 32, steps); index += 4) {
      // Steps are published in order, or a warp could get two phases ahead of a barrier.
      if (index > 0) take_over(warp());
      const int stage = publish(index, step, choice.audience, kBytes, index == mine && quarter == 0);
      if (index + 1 < steps) hand_over((warp() + 1) % 4);
      if (index == mine && (quarter == 0 || !choice.is_whole)) copy(item, piece, choice, stage);
      __syncwarp();
    }
  }

  __device__ void copy(const Item& item, const Piece& piece, const Plan::Choice& choice, int stage) {
    const int row = 16 * quad_lane();
    Barrier& full = ring_.full[stage][choice.audience];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = item.batch * streams_.batch[i] + item.head * streams_.head[i];
#pragma unroll
      for (int slab = 0; slab < Ring::D / 64; ++slab)
        copy_box(ring_.tiles[stage][i].slabs[slab][row], streams_.maps[i][piece.map], 64 * slab, piece.w, piece.h,
                 piece.t, head, full);
    }
    if constexpr (Ring::kStats > 0) {
      const int64_t slot = int64_t(item.batch * s_.heads + item.head) * s_.slots + piece.slot;
      const int bytes = (choice.is_whole ? 64 : 16) * Ring::kStats * sizeof(float);
      copy_bytes(ring_.stats[stage][row / 2], s_.stats + slot * Ring::kStats, bytes, full);
    }
  }
};
