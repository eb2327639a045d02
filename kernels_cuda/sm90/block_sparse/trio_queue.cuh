// The queue from a block's tile scheduler to its loaders, in shared memory.
//
// It carries batches. A batch is a header, or up to 24 steps of one work tile: one for each quad of the loaders.
// The scheduler holds each batch back until it has the next, into which the last links lead.
#pragma once
#include "trio_pipeline.cuh"

// A step is four entries, one for each quarter. An entry is a piece's index, and then the bits of its consumer mask.
constexpr int kMaskBits = kTrio;
constexpr uint32_t kAllConsumers = (1 << kMaskBits) - 1;

__device__ inline uint32_t consumer_mask(const uint4& step) {
  return (step.x | step.y | step.z | step.w) & kAllConsumers;
}

struct alignas(16) Batch {
  static constexpr int kMaxSteps = 24;

  // A header has three entries: its work tile (-1 after the last), whether that work tile is paced, and kAllConsumers.
  uint32_t entries[kMaxSteps][4];
  uint64_t links[kMaxSteps];  // as in TrioInfo
  int size, is_header;

  __device__ uint4& step(int index) { return reinterpret_cast<uint4&>(entries[index]); }
};

struct BatchQueue {
  static constexpr int kBatches = 5;

  Batch batches[kBatches];
  Mbarrier full[kBatches];
  Mbarrier empty[kBatches];

  __device__ void init(int loaders) {
    if (threadIdx.x < kBatches) full[threadIdx.x].init(kLanes);
    if (threadIdx.x < kBatches) empty[threadIdx.x].init(kLanes * loaders);
  }

  // Counts batches. It wraps after two laps, which keeps the batch and the parity.
  struct Cursor {
    uint32_t count = 0;

    __device__ int batch() const { return count % kBatches; }
    __device__ int parity() const { return count / kBatches; }
    __device__ void advance() { count = (count + 1) % (2 * kBatches); }
  };
};

// The scheduler's end. All lanes of its warp must call each method together.
template <class Pipeline>
class BatchWriter {
 public:
  __device__ explicit BatchWriter(BatchQueue& queue) : queue_(queue) {}

  // Adds so many steps, which must fit into the open batch. The lanes that hold them give their places, and others -1.
  __device__ void add_steps(int steps, const uint4& entries, int place) {
    add(steps, entries, place);
    if (size_ == Batch::kMaxSteps) close(false);
  }

  __device__ void add_header(int work_index, bool is_paced) {
    if (size_ > 0) close(false);
    add(1, {uint32_t(work_index), is_paced, kAllConsumers}, lane_index() == 0 ? 0 : -1);
    close(true);
  }

  // Adds the header that ends the loaders and the consumers, and a second that only pushes it out.
  __device__ void finish() {
#pragma unroll 1
    for (int i = 0; i < 2; ++i) add_header(-1, false);
  }

 private:
  // A consumer waits for a step that is up to this far ahead while it holds its own.
  static constexpr int kNear = 3;
  static_assert(kNear < Pipeline::kStages);
  // A link's target is at most a queue of batches ahead of the slowest loader. So the previous phase of its barrier,
  // 32 laps earlier, is complete.
  static_assert(BatchQueue::kBatches * Batch::kMaxSteps + Pipeline::kStages <= Pipeline::kPositions / 2);

  BatchQueue& queue_;
  BatchQueue::Cursor open_;  // the batch that is being filled; the held batch is the one before
  int size_ = 0, held_size_ = 0;
  uint32_t held_mask_ = 0;      // lane i has the consumer mask of the held batch's step i, or 0
  uint32_t held_position_ = 0;  // in the pipeline, of the held batch's first step

  __device__ void add(int steps, const uint4& entries, int place) {
    if (size_ == 0) queue_.empty[open_.batch()].wait_parity(open_.parity() ^ 1);
    if (place >= 0) queue_.batches[open_.batch()].step(size_ + place) = entries;
    size_ += steps;
  }

  // Links and publishes the held batch, and holds the open one.
  __device__ void close(bool is_header) {
    Batch& open = queue_.batches[open_.batch()];
    if (lane_index() == 0) open.size = size_;
    if (lane_index() == 0) open.is_header = is_header;
    __syncwarp();
    const uint32_t mask = lane_index() < size_ ? consumer_mask(open.step(lane_index())) : 0;
    if (held_size_ > 0) {
      const int held = (open_.count + BatchQueue::kBatches - 1) % BatchQueue::kBatches;
      uint64_t links = 0;
#pragma unroll 1
      for (int consumer = kTrio - 1; consumer >= 0; --consumer) links = links << 16 | link(consumer, mask, is_header);
      if (lane_index() < held_size_) queue_.batches[held].links[lane_index()] = links;
      queue_.full[held].arrive(1);
    }
    held_position_ = (held_position_ + held_size_) % Pipeline::kPositions;
    held_size_ = size_;
    held_mask_ = mask;
    size_ = 0;
    open_.advance();
  }

  // Returns, in lane i, a consumer's link from step i of the held batch. So that no link leads further than the next
  // batch, a consumer that has no step in a batch passes through its first: that is what `max(…, 1u)` does.
  __device__ uint32_t link(int consumer, uint32_t open_mask, bool is_open_header) const {
    const uint32_t held_visits = max(__ballot_sync(kAllLanes, held_mask_ >> consumer & 1), 1u);
    const uint32_t open_steps = __ballot_sync(kAllLanes, open_mask >> consumer & 1);
    const uint32_t later = held_visits & ~bits_below(lane_index() + 1);
    const int target = later ? __ffs(later) - 1 : held_size_ + __ffs(max(open_steps, 1u)) - 1;

    uint32_t link = Pipeline::link_to(held_position_ + target);
    if (!later) link |= is_open_header ? TrioLink::kHeader : open_steps ? 0 : TrioLink::kPass;
    if (target - lane_index() > kNear) link |= TrioLink::kFar;
    return held_visits >> lane_index() & 1 ? link : TrioLink::kAbsent;
  }
};
