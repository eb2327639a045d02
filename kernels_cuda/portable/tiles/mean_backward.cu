// The gradient of tile means: an equal share for each token that took part, zeros for the others.
//
// A block owns 32 columns (see columns.cuh) and uses no shared memory. Writing the result bounds its speed.
#include "columns.cuh"

struct Params {
  Tiles tiles;
  Rows d_mean, dx;
};

template <class T>
__device__ void tile_mean_backward(const Params& p) {
  const Column column(p.tiles);
  if (column.index >= p.tiles.columns) return;
  const int size = __ldg(p.tiles.sizes + column.tile);
  const int count = __ldg(p.tiles.counts + column.tile);

  float d_mean[8];
  unpack8<T>(__ldg(column.at<T>(p.d_mean, column.tile)), d_mean);
  const uint4 share = divide_by_size<T>(d_mean, size, p.tiles.volume);
  const auto address = [&](int token) { return column.at<T>(p.dx, token); };
  const auto store = [&](int rank, int, uint4* dx) { *dx = rank < size || size < 0 ? share : uint4{}; };
  column.for_each_token<8>(count, address, store);
}

#define KERNEL(T)                                                                                 \
  extern "C" __global__ __launch_bounds__(kThreads) void tile_mean_backward_##T(const Params p) { \
    tile_mean_backward<T>(p);                                                                     \
  }
KERNEL(bf16)
KERNEL(fp16)
