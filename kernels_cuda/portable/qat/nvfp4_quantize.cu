// NVFP4 fake quantisation, bit for bit as in ops/qat/reference.py.
//
// A block owns 2048 consecutive values of the result, and uses no shared memory. A thread has eight, and shares a group
// with its neighbour. One read and one write of the tensor bound its speed.
#include "indices.cuh"
#include "numbers.cuh"
#include "rows.cuh"
#include "warps.cuh"

constexpr int kThreads = 256;

// Mirrors `Quantize` in ops/qat/cubin.py.
struct Params {
  Rows x;
  uint4* out;  // contiguous [batch, padded, heads, dim]
  int64_t chunks;
  int tokens, padded, heads, dim;  // dim: a multiple of 16. Tokens past the end read as zeros.
  int interleaves;
};

// The key that qat_forward.cu wants in this row: of each 64, a lane of an accumulator then gets 16 in sequence.
__device__ inline int interleaved(int row) { return (row & ~63) | (row & 6) << 3 | (row & 56) >> 2 | (row & 1); }

// `x` ≥ 0 to nearest even in a format with kBits of mantissa, through the fp32 adder.
template <int kBits>
__device__ inline float round_to(float x, float smallest_normal, float largest) {
  x = fminf(x, largest);
  const float magic = fmaxf(__uint_as_float(__float_as_uint(x) & 0x7f800000), smallest_normal) * (1 << (23 - kBits));
  return __fsub_rn(__fadd_rn(x, magic), magic);
}

template <class T>
__device__ void nvfp4_quantize(const Params& p) {
  const int64_t chunk = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  int64_t rest = chunk;
  const int channel = 8 * peel(rest, p.dim / 8), head = peel(rest, p.heads), row = peel(rest, p.padded);
  const int token = p.interleaves ? interleaved(row) : row;
  float x[8] = {};
  if (chunk < p.chunks && token < p.tokens)
    unpack8<T>(__ldg(reinterpret_cast<uint4*>(p.x.at<T>(rest, token, head) + channel)), x);

  uint32_t bits = 0;  // as integers, magnitudes keep their order and NaN is the largest
#pragma unroll
  for (const float value : x) bits = max(bits, __float_as_uint(fabsf(value)));
  const float largest = __uint_as_float(max(bits, __shfl_xor_sync(kAllLanes, bits, 1)));
  const float scale = largest != largest ? largest : round_to<3>(__fdiv_rn(largest, 6), 0x1p-6f, 448);
  const float inverse = __frcp_rn(scale);
#pragma unroll
  for (float& value : x) value = copysignf(scale * round_to<1>(__fmul_rn(fabsf(value), inverse), 1, 6), value);
  if (chunk < p.chunks) p.out[chunk] = pack8<T>(x);
}

#define KERNEL(T) \
  extern "C" __global__ __launch_bounds__(kThreads) void nvfp4_quantize_##T(const Params p) { nvfp4_quantize<T>(p); }
KERNEL(bf16)
KERNEL(fp16)
