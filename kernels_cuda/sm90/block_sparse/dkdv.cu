// dk and dv of block-sparse attention. The main loop is in sparse_key_gradients.cuh.
//
// A block stays resident and owns 128 keys of one head at a time: 64 to a consumer warpgroup, with dk and dv in
// registers. Shared memory holds their k and v, and a ring of q, d_out and the queries' statistics.
// The tensor cores bound it, with shared memory's bandwidth close behind.
#include "key_gradients.cuh"

struct PlainTail {
  static constexpr int kStages = 5, kStats = 2;

  __device__ explicit PlainTail(const RowPair&) {}

  template <class T, int N, class Reader>
  __device__ void add(float (&dk)[N], float (&dv)[N], float (&weights)[32], float (&d_weights)[32],
                      const Reader& reader) const {
    uint32_t rounded[16], d_scores[16];
    pack_fragment<T>(rounded, weights);
    wgmma::start_sum<T>(dv, rounded, reader.tile(1));
    wgmma::wait<1>(d_weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] *= d_weights[i];
    pack_fragment<T>(d_scores, weights);
    wgmma::start_sum<T>(dk, d_scores, reader.tile(0));
    wgmma::wait(dk, dv, rounded);
  }
};

template <class T, int D>
__device__ void sparse_dkdv(const Streams& streams, const Schedule& schedule, const Params& params) {
  key_gradients<T, D, PlainTail>(streams, schedule, params);
}

TW_SPARSE_KERNELS(sparse_dkdv)
