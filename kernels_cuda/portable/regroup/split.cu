// One level of the tree that regroups tokens: it halves every run of blocks, at the median along the run's own axis.
//
// A thread block owns one run, and the host gives it fewer warps at each level. It finds the axis from a sample, counts
// the tokens into bins along it, and moves them to their halves in a stable partition, with empty slots last. All sums
// are of integers, so the result does not depend on their order. Shared memory holds a histogram for each warp.
// Gathering the features bounds the top levels, and finding the axes the lower ones.
#include "indices.cuh"
#include "numbers.cuh"
#include "ordering.cuh"
#include "side.cuh"

constexpr int kHeld = 4;    // how many tokens a lane holds at a time, which is also its share of the sample
constexpr int kRounds = 4;  // how often two-means refines an axis
constexpr int kBins = 4 * kLanes;
// Between the count and the move, a slot keeps its bin in the bits above its token. So -1 is in the last bin.
constexpr int kEmptyBin = kBins - 1;
constexpr int kTokenBits = 25;

// The queries or the keys. A level reads the table `from`, and writes the table `to`.
struct Tree {
  const uint4* features;  // [heads, tokens]
  int *from, *to;         // [heads, slots]
  Slots slots;
  int heads, tokens, blocks;  // the heads of all samples, and the ordinary blocks of each
};

struct Params {
  Tree queries, keys;
  int level;
};

// Returns c plus the dot product of four unsigned bytes and four signed ones.
__device__ inline int dp4a_u32_s32(uint32_t a, uint32_t b, int c) {
  asm("dp4a.u32.s32 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}

// A direction among the features, as a signed byte for each.
struct Axis {
  uint32_t words[4];

  __device__ int dot(const uint4& features) const {
    const uint32_t x[4] = {features.x, features.y, features.z, features.w};
    int sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = dp4a_u32_s32(x[i], words[i], sum);
    return sum;
  }
};

// Each feature's sum over some of a sample's tokens, and their number.
struct Sums {
  uint32_t pairs[8];  // 16-bit sums: pair 2 i has the even bytes of the features' word i, and the next the odd ones
  int count;

  __device__ int of(int feature) const { return pairs[feature / 4 * 2 + feature % 2] >> feature % 4 / 2 * 16 & 0xffff; }
};

// 128 tokens of a run, one from each of as many equal stretches. Every warp of the thread block holds the same ones.
class Sample {
 public:
  __device__ Sample(const uint4* features, const int* run, int size) {
    int tokens[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t index = i * kLanes + lane_index();
      const uint32_t stretch = size / (kHeld * kLanes);
      tokens[i] = run[uint64_t(index) * size / (kHeld * kLanes) + __umulhi(index * 0x9e3779b1u, stretch)];
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      exists_[i] = tokens[i] >= 0;
      x_[i] = exists_[i] ? __ldg(features + tokens[i]) : uint4{};
    }
    all_ = sum(exists_);
  }

  // Runs two-means: the axis joins the means of two clusters, and the clusters are the tokens above and below the mean
  // along the axis. At first the token farthest from the mean is a cluster of its own.
  __device__ void find_axis() {
    bool is_above[kHeld];
    mark_farthest(is_above);
#pragma unroll 1
    for (int round = 0; round <= kRounds; ++round) {
      // Aim the axis at the upper cluster, and project the sample onto it.
      aim_at(sum(is_above));
      int places[kHeld];
      int place_sum = 0;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        places[i] = axis_.dot(x_[i]);
        place_sum += places[i];
      }
      centre_ = __reduce_add_sync(kAllLanes, place_sum) * inverse_count();

      // The tokens above the mean are the new upper cluster.
      int deviation = 0;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        is_above[i] = exists_[i] && places[i] > centre_;
        deviation += is_above[i] ? places[i] - centre_ : 0;
      }

      // Size the bins. The median lies within one mean deviation of the mean, and they cover two to either side.
      const int half_deviations = __reduce_add_sync(kAllLanes, deviation);
      bins_per_unit_ = __fdividef(kBins / 8 * all_.count, max(half_deviations, 1));
    }
  }

  __device__ uint32_t bin(const uint4& features) const {
    return min(__float2uint_rd(fmaf(axis_.dot(features) - centre_, bins_per_unit_, kBins / 2)), kEmptyBin - 1);
  }

 private:
  uint4 x_[kHeld];
  bool exists_[kHeld];
  Sums all_;
  Axis axis_;
  int centre_;
  float bins_per_unit_;

  __device__ float inverse_count() const { return __fdividef(1, max(all_.count, 1)); }

  __device__ Sums sum(const bool (&is_taken)[kHeld]) const {
    Sums sums = {};
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t x[4] = {x_[i].x, x_[i].y, x_[i].z, x_[i].w};
#pragma unroll
      for (int j = 0; j < 8; ++j) sums.pairs[j] += is_taken[i] * __byte_perm(x[j / 2], 0, j % 2 ? 0x4341 : 0x4240);
      sums.count += is_taken[i];
    }
#pragma unroll
    for (uint32_t& pair : sums.pairs) pair = __reduce_add_sync(kAllLanes, pair);
    sums.count = __reduce_add_sync(kAllLanes, sums.count);
    return sums;
  }

  // Packs a number for each feature, which `of(feature)` gives, into bytes.
  template <class Of>
  static __device__ Axis to_bytes(Of of, float factor) {
    Axis bytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float four[4] = {of(4 * i), of(4 * i + 1), of(4 * i + 2), of(4 * i + 3)};
      bytes.words[i] = pack_int8(four, factor);
    }
    return bytes;
  }

  __device__ void mark_farthest(bool (&is_farthest)[kHeld]) const {
    const Axis mean = to_bytes([&](int feature) { return float(all_.of(feature)); }, inverse_count());
    uint32_t ranks[kHeld];  // the squared distance from the mean, and below it the index, which breaks ties
    uint32_t max_rank = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const uint32_t x[4] = {x_[i].x, x_[i].y, x_[i].z, x_[i].w};
      uint32_t square = 0;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t distances = __vabsdiffu4(x[j], mean.words[j]);
        square = __dp4a(distances, distances, square);
      }
      ranks[i] = exists_[i] ? square * (kHeld * kLanes) + i * kLanes + lane_index() : 0;
      max_rank = max(max_rank, ranks[i]);
    }
    max_rank = __reduce_max_sync(kAllLanes, max_rank);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) is_farthest[i] = exists_[i] && ranks[i] == max_rank;
  }

  // Points the axis from the sample's mean to that of a cluster.
  __device__ void aim_at(const Sums& cluster) {
    float steps[kFeatures];
    float longest = 1;
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) {
      steps[i] = cluster.of(i) * all_.count - all_.of(i) * cluster.count;
      longest = fmaxf(longest, fabsf(steps[i]));
    }
    axis_ = to_bytes([&](int feature) { return steps[feature]; }, __fdividef(127, longest));
  }
};

// Where a warp's tokens go. Those in the bins below `bin` go left, and so do the first `ties` in that bin.
struct Partition {
  int bin, ties;
  int left, filled;        // how many tokens the left half takes, and how many both take
  int below, tied, empty;  // how many slots of each kind have come so far

  // `room` is the left half's number of slots, and `size` the run's.
  __device__ Partition(const int4* histograms, int room, int size) {
    // Each lane adds up four bins, over all warps and over those before its own.
    int all[4] = {};
    int before[4] = {};
    for (int warp = 0; warp < blockDim.x / kLanes; ++warp) {
      const int4 counts = histograms[warp * kLanes + lane_index()];
      const int four[4] = {counts.x, counts.y, counts.z, counts.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        all[i] += four[i];
        before[i] += warp < threadIdx.x / kLanes ? four[i] : 0;
      }
    }
    const auto count_in_bins = [](const int (&counts)[4], int first_bin, int end_bin) {
      int sum = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sum += uint32_t(4 * lane_index() + i - first_bin) < end_bin - first_bin ? counts[i] : 0;
      return __reduce_add_sync(kAllLanes, sum);
    };
    filled = size - count_in_bins(all, kEmptyBin, kBins);
    left = min(room, filled);

    // Bisect for the last bin below which fewer than `left` tokens lie.
    bin = 0;
#pragma unroll
    for (int half = kBins / 2; half; half /= 2) bin += count_in_bins(all, 0, bin + half) < left ? half : 0;
    ties = left - count_in_bins(all, 0, bin);

    // This warp's slots follow those of the warps before it.
    below = count_in_bins(before, 0, bin);
    tied = count_in_bins(before, bin, bin + 1);
    empty = count_in_bins(before, kEmptyBin, kBins);
  }

  // Returns the new slot of this lane's token. The warp takes its slots in order, 32 at a time.
  __device__ int move(int slot, int own_bin) {
    const auto rank = [](int& so_far, bool is_of_kind) {
      const uint32_t lanes = __ballot_sync(kAllLanes, is_of_kind);
      const int before = so_far + count_lower_lanes(lanes);
      so_far += __popc(lanes);
      return before;
    };
    const int tied_before = rank(tied, own_bin == bin);
    const int left_before = rank(below, own_bin < bin) + min(tied_before, ties);
    const int empty_before = rank(empty, own_bin == kEmptyBin);
    if (own_bin == kEmptyBin) return filled + empty_before;
    return own_bin < bin || (own_bin == bin && tied_before < ties) ? left_before
                                                                   : left + slot - empty_before - left_before;
  }
};

extern "C" __global__ __launch_bounds__(768) void regroup_split(const __grid_constant__ Params p) {
  extern __shared__ int4 histograms[];  // [warps, kBins / 4]
  histograms[threadIdx.x] = {};
  griddepcontrol_launch_and_wait();

  // Find the run. Each level cuts the blocks as evenly as it can, so its cuts include those of the level above.
  const bool is_keys = blockIdx.x >> p.level >= p.queries.heads;
  const Tree& tree = is_keys ? p.keys : p.queries;
  const int64_t head = (blockIdx.x >> p.level) - (is_keys ? p.queries.heads : 0);
  const int64_t index = blockIdx.x & ((1 << p.level) - 1);
  const auto cut = [&](int half) { return kBlock * int((2 * index + half) * tree.blocks >> (p.level + 1)); };
  const int room = cut(1) - cut(0);
  const int size = cut(2) - cut(0);
  const int64_t start = head * tree.slots.count + tree.slots.first_ordinary + cut(0);
  int* from = tree.from + start;
  int* to = tree.to + start;
  const uint4* features = tree.features + head * tree.tokens;

  // A run of one block is finished, and is only copied.
  if (size <= kBlock) {
    for (int slot = threadIdx.x; slot < size; slot += blockDim.x) to[slot] = from[slot];
    return;
  }

  // Find the axis. All warps read the sample before any of them writes a bin into `from`.
  Sample sample(features, from, size);
  sample.find_axis();
  __syncthreads();

  // Each warp counts a stretch of the run into its histogram, and notes each token's bin in `from`.
  const int stretch = kLanes * ceil_div(size, blockDim.x);
  const int first = warp_index() * stretch;
  const int end = min(first + stretch, size);
  const auto load = [&](int (&words)[kHeld], int at) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) words[i] = at + i * kLanes < end ? from[at + i * kLanes + lane_index()] : -1;
  };
  int* histogram = reinterpret_cast<int*>(histograms + warp_index() * kLanes);
  int words[kHeld], next[kHeld];
  load(next, first);
  for (int at = first; at < end; at += kHeld * kLanes) {
    uint4 x[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      words[i] = next[i];
      x[i] = words[i] >= 0 ? __ldg(features + words[i]) : uint4{};
    }
    load(next, at + kHeld * kLanes);
#pragma unroll
    for (int i = 0; i < kHeld && at + i * kLanes < end; ++i) {
      const uint32_t bin = words[i] >= 0 ? sample.bin(x[i]) : kEmptyBin;
      from[at + i * kLanes + lane_index()] = bin << kTokenBits | words[i];
      atomicAdd(histogram + bin, 1);
    }
  }
  load(next, first);
  __syncthreads();

  // Find the median's bin from all the histograms, and move the same stretch to its halves.
  Partition partition(histograms, room, size);
  for (int at = first; at < end; at += kHeld * kLanes) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) words[i] = next[i];
    load(next, at + kHeld * kLanes);
#pragma unroll
    for (int i = 0; i < kHeld && at + i * kLanes < end; ++i) {
      const int bin = uint32_t(words[i]) >> kTokenBits;
      const int slot = partition.move(at + i * kLanes + lane_index(), bin);
      to[slot] = bin == kEmptyBin ? -1 : words[i] & ((1 << kTokenBits) - 1);
    }
  }
}
