// Five taps along the frames, silu, and then optionally each row scaled to unit length.
//
// A block owns consecutive rows of a frame (see walk.cuh) through a run of frames. A thread has eight channels. It
// keeps their taps and four unfinished sums in registers, so it reads a frame once. That leaves few registers for
// loads in flight: they go through a cp.async pipeline in shared memory, where each thread has its own stages and needs
// no barrier. One read and one write of the tensor bound its speed.
#include "activation.cuh"
#include "walk.cuh"

constexpr int kThreads = 128;
constexpr int kResidentThreads = 512;
constexpr int kStages = 8;
constexpr int kTaps = 5;
constexpr int kHalo = kTaps / 2;  // the frames that a result needs on each side

struct Params {
  Operand x, out, weight;  // a row of weight is a head's dense [dim, kTaps]
  Walk walk;               // of one frame
  Divisor runs;            // the runs of `run_frames` frames that cover the video
  int frames, run_frames, l2norm;
};

// Starts a copy of 16 bytes, or of zeros, and commits it as a group of its own.
__device__ inline void cp_async_commit(uint4* to, const void* from, bool exists) {
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.commit_group;"
               ::"r"(address), "l"(from), "r"(exists ? 16 : 0)
               : "memory");
}

template <int kPending>
__device__ inline void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Delivers one thread's frames `first - kHalo` to `end + kHalo - 1`, in order, with zeros beyond the ends of the video.
struct Pipeline {
  uint4 (&stages)[kStages][kThreads];
  const char* from;
  int64_t stride;
  uint32_t frame;  // the next to fetch. Those before frame 0 wrap around, and so count as beyond `stop`.
  uint32_t stop;

  __device__ Pipeline(uint4 (&stages)[kStages][kThreads], const Params& p, const RowCoord& row, int first, int end)
      : stages(stages), stride(p.x.frame), frame(first - kHalo), stop(min(end + kHalo, p.frames)) {
    from = reinterpret_cast<const char*>(row.at(p.x, p.walk.lane())) + (first - kHalo) * stride;
#pragma unroll
    for (int i = 1; i < kStages; ++i) fetch();
  }

  __device__ uint4& stage() const { return stages[frame % kStages][threadIdx.x]; }

  __device__ void fetch() {
    cp_async_commit(&stage(), from, frame < stop);
    from += stride;
    ++frame;
  }

  __device__ uint4 pop() {
    fetch();
    cp_async_wait_group<kStages - 1>();
    return stage();  // the oldest, which the next fetch will replace
  }
};
static_assert((kStages & (kStages - 1)) == 0, "stages must stay in order where `frame` wraps around");

// The convolution of eight channels.
struct Filter {
  float taps[8][kTaps];
  float acc[8][kTaps - 1] = {};  // acc[c][j] has taps 0 to j of a coming result

  template <class W>
  __device__ void load_taps(const uint4* head, int lane) {
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      float eight[8];
      load_weights<W>(head, kTaps * lane + i, eight);
#pragma unroll
      for (int j = 0; j < 8; ++j) taps[(8 * i + j) / kTaps][(8 * i + j) % kTaps] = eight[j];
    }
  }

  // Takes in a frame, and gives the result for kHalo frames earlier.
  template <class T>
  __device__ void push(const uint4& frame, float (&result)[8]) {
    float x[8];
    unpack8<T>(frame, x);
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      result[c] = fmaf(taps[c][kTaps - 1], x[c], acc[c][kTaps - 2]);
#pragma unroll
      for (int j = kTaps - 2; j >= 0; --j) acc[c][j] = fmaf(taps[c][j], x[c], j ? acc[c][j - 1] : 0.f);
    }
  }
};

template <class T, class W>
__device__ void convolve(const Params& p) {
  __shared__ uint4 stages[kStages][kThreads];
  int group = blockIdx.x;  // the runs of the same rows start together, so that L2 may serve the frames they share
  const int first = p.runs.peel(group) * p.run_frames;
  const int end = min(first + p.run_frames, p.frames);
  const RowCoord row(p.walk, group, kThreads);
  Pipeline pipeline(stages, p, row, first, end);
  Filter filter;
  filter.load_taps<W>(row.at(p.weight, 0), p.walk.lane());
  char* to = reinterpret_cast<char*>(row.at(p.out, p.walk.lane())) + first * p.out.frame;

  // Prologue: fill the filter with the frames that come before the first result.
  float y[8];
#pragma unroll
  for (int i = 1; i < kTaps; ++i) filter.push<T>(pipeline.pop(), y);

  // Main loop: each frame that comes in completes one result.
#pragma unroll 2
  for (int frame = first; frame < end; ++frame) {
    filter.push<T>(pipeline.pop(), y);
    activate(y, p.l2norm, p.walk.lanes());
    *reinterpret_cast<uint4*>(to) = pack8<T>(y);
    to += p.out.frame;
  }
  cp_async_wait_group<0>();
}

VDN_KERNELS(vdn_temporal_conv, convolve, bf16)
VDN_KERNELS(vdn_temporal_conv, convolve, fp16)
