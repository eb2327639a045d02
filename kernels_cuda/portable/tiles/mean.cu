// The mean of each tile's tokens, for up to three tensors, read in the model's own token order.
//
// A block owns 32 columns (see columns.cuh), sums them in registers and uses no shared memory. Reading each input
// once bounds its speed, so every lane keeps eight 16-byte loads in flight.
#include "columns.cuh"

struct Params {
  Tiles tiles;
  Rows xs[3];
  uint4* means;  // contiguous [tensors, batch, tiles, heads, dim]
  int batch;
};

template <class T>
__device__ void tile_mean(const Params& p) {
  Column column(p.tiles);
  if (column.index >= p.tiles.columns) return;
  const Rows x = p.xs[column.sample / p.batch];
  column.sample %= p.batch;
  const int size = __ldg(p.tiles.sizes + column.tile);

  float sum[8] = {};
  const auto load = [&](int token) { return __ldg(column.at<T>(x, token)); };
  const auto add = [&](int, int, const uint4& loaded) {
    float values[8];
    unpack8<T>(loaded, values);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum[i] += values[i];
  };
  column.for_each_token<8>(min(size, __ldg(p.tiles.counts + column.tile)), load, add);
  column_sum(sum);
  if (column.lane == 0) p.means[column.index] = divide_by_size<T>(sum, size, p.tiles.volume);
}

#define KERNEL(T)                                                                                          \
  extern "C" __global__ __launch_bounds__(kThreads) void tile_mean_##T(const __grid_constant__ Params p) { \
    tile_mean<T>(p);                                                                                       \
  }
KERNEL(bf16)
KERNEL(fp16)
