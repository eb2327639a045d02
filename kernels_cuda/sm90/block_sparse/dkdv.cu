// dk and dv of block-sparse attention. The main loop is in dkdv_mainloop.cuh.
//
// A persistent, warp-specialised block owns 128 keys of one head at a time: 64 to a consumer warpgroup, with dk and dv
// in registers. Shared memory holds their k and v, and a pipeline of q, d_out and the queries' statistics.
// The tensor cores bound it, with shared memory's bandwidth close behind.
#include "dkdv_mainloop.cuh"

struct UnquantizedUpdate {
  static constexpr int kStages = 5;
  static constexpr int kStats = 2;

  __device__ explicit UnquantizedUpdate(const RowPair&) {}

  template <class T, int N, class Pipeline>
  __device__ void accumulate(float (&dk)[N], float (&dv)[N], float (&weights)[32], float (&d_weights)[32],
                             const PairConsumer<Pipeline>& consumer) const {
    uint32_t packed_weights[16], d_scores[16];

    // Issue dv += weights · d_out.
    pack_fragment<T>(packed_weights, weights);
    wgmma::gemm_nn<T>(dv, packed_weights, consumer.tile(kOutputGradients));

    // Compute d_scores = weights * d_weights while that matmul is in flight.
    wgmma::wait_group<1>(d_weights);
#pragma unroll
    for (int i = 0; i < 32; ++i) weights[i] *= d_weights[i];
    pack_fragment<T>(d_scores, weights);

    // Add d_scores · q to dk.
    wgmma::gemm_nn<T>(dk, d_scores, consumer.tile(kQueries));
    wgmma::wait_group(dk, dv, packed_weights);
  }
};

template <class T, int D>
__device__ void sparse_dkdv(const Streams& streams, const Schedule& schedule, const Params& params) {
  run_dkdv<T, D, UnquantizedUpdate>(streams, schedule, params);
}

TW_SPARSE_KERNELS(sparse_dkdv)
