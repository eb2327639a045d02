// The frame of every block-sparse kernel: which warpgroup does what, and the entry points.
#pragma once
#include "producer.cuh"

// The body of a block-sparse kernel: the last warpgroup produces, and the others call `consume` for each item.
// `still` are the tensors whose rows they read themselves.
template <class Ring, class Consume, class... Still>
__device__ inline void run_roles(Ring& ring, const Schedule& schedule, const Streams& streams, Consume consume,
                                 const Still&... still) {
  ring.init();
  if (warp_index() / 4 == kConsumers) {
    give_registers<40>();
    Producer<Ring>(ring, schedule, streams).run(still...);
  } else {
    take_registers<232>();
    Reader<Ring> reader(ring);
    for (int item; (item = reader.next_item()) >= 0; __syncwarp()) consume(reader, item);
  }
}

// Defines the kernels NAME_bf16_64 to NAME_fp16_128, which call NAME<T, D>.
#define TW_SPARSE_KERNEL(name, T, D)                                                      \
  extern "C" __global__ __launch_bounds__(kThreads, 1) void name##_##T##_##D(             \
      const __grid_constant__ Streams streams, const __grid_constant__ Schedule schedule, \
      const __grid_constant__ Params params) {                                            \
    name<T, D>(streams, schedule, params);                                                \
  }
#define TW_SPARSE_KERNELS(name)     \
  TW_SPARSE_KERNEL(name, bf16, 64)  \
  TW_SPARSE_KERNEL(name, bf16, 128) \
  TW_SPARSE_KERNEL(name, fp16, 64)  \
  TW_SPARSE_KERNEL(name, fp16, 128)
