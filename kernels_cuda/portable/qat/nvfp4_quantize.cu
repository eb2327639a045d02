// NVFP4 fake quantisation, bit for bit as in ops/qat/reference.py.
//
// A block owns 2048 consecutive values of the result, and uses no shared memory. A thread has eight, and shares a group
// of 16, with one E4M3 scale, with its neighbour. One read and one write of the tensor bound its speed.
#include "indices.cuh"
#include "numbers.cuh"
#include "rounding.cuh"
#include "rows.cuh"
#include "warps.cuh"

constexpr int kThreads = 256;

struct Params {
  Rows x;
  uint4* out;      // contiguous [batch, padded, heads, dim]
  int64_t chunks;  // of eight values, in `out`
  // `dim` is a multiple of 16. The tokens from `tokens` to `padded` read as zeros.
  int tokens, padded, heads, dim;
  int interleaves;  // whether `out` has its tokens in the order of `interleaved`
};

// Returns the key that sm90/qat/forward.cu wants in this row. In that order, a lane of an accumulator gets 16
// consecutive keys of each 64.
__device__ inline int interleaved(int row) { return (row & ~63) | (row & 6) << 3 | (row & 56) >> 2 | (row & 1); }

template <class T>
__device__ void nvfp4_quantize(const Params& p) {
  const int64_t chunk = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int64_t rest = chunk;
  const int channel = 8 * peel(rest, p.dim / 8);
  const int head = peel(rest, p.heads);
  const int row = peel(rest, p.padded);
  const int token = p.interleaves ? interleaved(row) : row;
  float x[8] = {};
  if (chunk < p.chunks && token < p.tokens)
    unpack8<T>(__ldg(reinterpret_cast<uint4*>(p.x.at<T>(rest, token, head) + channel)), x);

  // Find the group's amax. As integers, magnitudes keep their order and NaN is the largest.
  uint32_t bits = 0;
#pragma unroll
  for (const float value : x) bits = max(bits, __float_as_uint(fabsf(value)));
  const float amax = __uint_as_float(max(bits, __shfl_xor_sync(kAllLanes, bits, 1)));

  // Round the scale to E4M3, and the scaled values to E2M1.
  const float scale = amax != amax ? amax : round_to<3>(__fdiv_rn(amax, 6), 0x1p-6f, 448);
  const float inverse = __frcp_rn(scale);
#pragma unroll
  for (float& value : x) value = copysignf(scale * round_to<1>(__fmul_rn(fabsf(value), inverse), 1, 6), value);
  if (chunk < p.chunks) p.out[chunk] = pack8<T>(x);
}

#define KERNEL(T) \
  extern "C" __global__ __launch_bounds__(kThreads) void nvfp4_quantize_##T(const Params p) { nvfp4_quantize<T>(p); }
KERNEL(bf16)
KERNEL(fp16)
