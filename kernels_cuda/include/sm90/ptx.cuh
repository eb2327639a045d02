// Hopper's shared memory, barriers, TMA and register reallocation. Each wrapper is named after its PTX instruction.
#pragma once
#include "warps.cuh"

constexpr int kWarpgroup = 128;
constexpr int kSharedBytes = 227 * 1024;  // all that a block can have

// A CUtensorMap, which the host encodes.
struct alignas(64) TensorMap {
  char bytes[128];
};

// PTX names shared memory by a 32-bit address.
__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Returns the block's dynamic shared memory as a `Layout`.
template <class Layout>
__device__ inline Layout& shared_memory() {
  static_assert(sizeof(Layout) <= kSharedBytes);
  extern __shared__ __align__(1024) char bytes[];
  // Without `uniform`, ptxas derives this address from a special register at every use.
  return *static_cast<Layout*>(__cvta_shared_to_generic(uniform(shared_address(bytes))));
}

// The named barriers 1 to 7 belong to `sync_warpgroup`, and the rest to the kernel.
constexpr int kFirstFreeBarrier = 8;

__device__ inline void sync_warpgroup(int warpgroup) { bar_sync(warpgroup + 1, kWarpgroup); }

// Orders this thread's ordinary accesses to shared memory before those of TMA and wgmma.
__device__ inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Is true in one lane of the warp. Under it a copy with uniform operands is one instruction, and not a loop over lanes.
__device__ inline bool elect_sync() {
  int is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}" : "=r"(is_elected));
  return is_elected;
}

template <int kRegisters>
__device__ inline void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

struct Mbarrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive(int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  __device__ void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Tells whether the phase of this parity is complete.
  __device__ bool test_parity(int parity) {
    int is_complete;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                 : "=r"(is_complete)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return is_complete;
  }
  // Spins until the phase of this parity is complete.
  __device__ void wait_parity(int parity) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra.uni again;}"
                 ::"r"(shared_address(this)), "r"(parity)
                 : "memory");
  }
};

// Loads one box of a five-axis tensor map. Rows that lie outside the map arrive as zeros, and `done` counts them too.
__device__ inline void tma_load(void* to, const TensorMap& map, int c0, int c1, int c2, int c3, int c4,
                                Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4,%5,%6}], [%7];"
      ::"r"(shared_address(to)), "l"(&map), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4), "r"(shared_address(&done))
      : "memory");
}

// Loads contiguous bytes, which needs no tensor map.
__device__ inline void cp_async_bulk(void* to, const void* from, int bytes, Mbarrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}
