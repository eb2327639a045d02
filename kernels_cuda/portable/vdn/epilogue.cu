// The readout's RMS norm, times its weight and the gate.
//
// A block owns consecutive rows (see walk.cuh). A thread has eight channels of kRows of them, and
// loads them all before it uses the first. It uses no shared memory; two reads and one write bound its speed.
#include "activation.cuh"
#include "walk.cuh"

constexpr int kThreads = 256;
constexpr int kResidentThreads = 1024;
constexpr int kRows = 2;  // of a thread

struct Params {
  Operand readout, gate, out;
  const uint4* weight;  // dense
  Walk walk;
  float inverse_dim, eps;
};

template <class T, class W>
__device__ void epilogue(const Params& p) {
  const uint32_t lane = p.walk.lane();
  RowCoord rows[kRows];
  uint4 readouts[kRows], gates[kRows];
  // Issue every load.
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    rows[i] = RowCoord(p.walk, blockIdx.x * kRows + i, kThreads);
    readouts[i] = __ldg(rows[i].at(p.readout, lane));
    gates[i] = __ldg(rows[i].at(p.gate, lane));
  }
  float weight[8];
  load_weights<W>(p.weight, lane, weight);

  // Normalise, gate and store each row.
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    float x[8], gate[8];
    unpack8<T>(readouts[i], x);
    unpack8<T>(gates[i], gate);
    const float scale = rsqrtf(sum_of_squares(x, p.walk.lanes()) * p.inverse_dim + p.eps);
#pragma unroll
    for (int j = 0; j < 8; ++j) x[j] = x[j] * scale * weight[j] * gate[j];
    *rows[i].at(p.out, lane) = pack8<T>(x);
  }
}

VDN_KERNELS(vdn_epilogue, epilogue, bf16)
VDN_KERNELS(vdn_epilogue, epilogue, fp16)
