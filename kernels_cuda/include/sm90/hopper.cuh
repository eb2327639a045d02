// Hopper's barriers, copy engine and register sharing. Shared memory is named by its 32-bit address.
#pragma once
#include "warps.cuh"

constexpr int kWarpgroup = 128;
constexpr int kSharedBytes = 227 * 1024;  // all that a block can have

struct alignas(64) TensorMap {
  char bytes[128];
};

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <class Layout>
__device__ inline Layout& shared_memory() {
  static_assert(sizeof(Layout) <= kSharedBytes);
  extern __shared__ __align__(1024) char bytes[];
  // Left to itself, ptxas derives this address from a special register at every use.
  return *static_cast<Layout*>(__cvta_shared_to_generic(uniform(shared_address(bytes))));
}

// Makes the compiler compute again what depends on `x`, where it would rather keep that in registers.
__device__ inline int opaque(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Barrier 0 belongs to __syncthreads.
__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroup) : "memory");
}

// One warp lets another go on, through one of barriers 8 to 15.
__device__ inline void hand_over(int baton) { asm volatile("bar.arrive %0, 64;" ::"r"(baton + 8) : "memory"); }
__device__ inline void take_over(int baton) { asm volatile("bar.sync %0, 64;" ::"r"(baton + 8) : "memory"); }

// Orders this thread's plain accesses to shared memory before those of the copy engine and the tensor cores.
__device__ inline void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kRegisters>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void give_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive(int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  __device__ void wait(int parity) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra.uni again;}"
                 ::"r"(shared_address(this)), "r"(parity)
                 : "memory");
  }
};

// Rows of the box that lie outside the map arrive as zeros, and count as bytes.
__device__ inline void copy_box(void* to, const TensorMap& map, int c0, int c1, int c2, int c3, int c4, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4,%5,%6}], [%7];"
      ::"r"(shared_address(to)), "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4), "r"(shared_address(&done))
      : "memory");
}

__device__ inline void copy_bytes(void* to, const void* from, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}
