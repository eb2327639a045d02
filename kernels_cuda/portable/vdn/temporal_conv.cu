// Five taps along the frames, silu, and then optionally each row scaled to unit length.
//
// A block owns consecutive rows of a frame (see vdn_rows.cuh) through a run of frames. A thread has eight channels. It
// keeps their taps and four unfinished sums in registers, so it reads a frame once. That leaves few registers for
// loads in flight: they land in a ring in shared memory, where each thread has its own slots and needs no barrier.
// One read and one write of the tensor bound its speed.
#include "activation.cuh"
#include "walk.cuh"

constexpr int kThreads = 128, kResidentThreads = 512, kSlots = 8;
constexpr int kTaps = 5, kReach = kTaps / 2;

// Mirrors `ConvParams` in ops/vdn/stages/cubin.py.
struct Params {
  Operand x, out, weight;  // a row of weight is a head's dense [dim, kTaps]
  Walk walk;               // of one frame
  Divisor runs;
  int frames, run_frames, l2norm;
};

// Starts a copy of 16 bytes, or of zeros, as a group of its own.
__device__ inline void copy_async(uint4* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.commit_group;" ::"r"(
                   uint32_t(__cvta_generic_to_shared(to))), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

template <int kPending>
__device__ inline void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory"); }

// One thread's frames `first - kReach` to `end + kReach - 1`, in order, with zeros beyond the ends of the video.
struct Frames {
  uint4 (&ring)[kSlots][kThreads];
  const char* from;
  int64_t stride;
  uint32_t frame, stop;  // the next to fetch: those before frame 0 wrap around, and so count as beyond `stop`

  __device__ Frames(uint4 (&ring)[kSlots][kThreads], const Params& p, const Place& place, int first, int end)
      : ring(ring), stride(p.x.frame), frame(first - kReach), stop(min(end + kReach, p.frames)) {
    from = reinterpret_cast<const char*>(place.in(p.x, p.walk.lane())) + (first - kReach) * stride;
#pragma unroll
    for (int i = 1; i < kSlots; ++i) fetch();
  }

  __device__ uint4& slot() const { return ring[frame % kSlots][threadIdx.x]; }

  __device__ void fetch() {
    copy_async(&slot(), from, frame < stop);
    from += stride, ++frame;
  }

  __device__ uint4 take() {
    fetch();
    wait_copies<kSlots - 1>();
    return slot();  // the oldest, which the next fetch will replace
  }
};
static_assert((kSlots & (kSlots - 1)) == 0, "slots must stay in order where `frame` wraps around");

// The convolution of eight channels.
struct Filter {
  float taps[8][kTaps], sums[8][kTaps - 1] = {};  // sums[c][j] has taps 0 to j of a coming result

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

  // Takes in a frame, and gives the result for kReach frames earlier.
  template <class T>
  __device__ void push(const uint4& frame, float (&result)[8]) {
    float x[8];
    unpack8<T>(frame, x);
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      result[c] = fmaf(taps[c][kTaps - 1], x[c], sums[c][kTaps - 2]);
#pragma unroll
      for (int j = kTaps - 2; j >= 0; --j) sums[c][j] = fmaf(taps[c][j], x[c], j ? sums[c][j - 1] : 0.f);
    }
  }
};

template <class T, class W>
__device__ void convolve(const Params& p) {
  __shared__ uint4 ring[kSlots][kThreads];
  int group = blockIdx.x;  // the runs of the same rows start together, so that L2 may serve the frames they share
  const int first = p.runs.peel(group) * p.run_frames, end = min(first + p.run_frames, p.frames);
  const Place place(p.walk, group, kThreads);
  Frames frames(ring, p, place, first, end);
  Filter filter;
  filter.load_taps<W>(place.in(p.weight, 0), p.walk.lane());
  char* to = reinterpret_cast<char*>(place.in(p.out, p.walk.lane())) + first * p.out.frame;

  float y[8];
#pragma unroll
  for (int i = 1; i < kTaps; ++i) filter.push<T>(frames.take(), y);
#pragma unroll 2
  for (int frame = first; frame < end; ++frame, to += p.out.frame) {
    filter.push<T>(frames.take(), y);
    activate(y, p.l2norm, p.walk.lanes());
    *reinterpret_cast<uint4*>(to) = pack8<T>(y);
  }
  wait_copies<0>();
}

VDN_KERNELS(vdn_temporal_conv, convolve, bf16)
VDN_KERNELS(vdn_temporal_conv, convolve, fp16)
