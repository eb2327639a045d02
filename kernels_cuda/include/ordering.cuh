// What sets the pace of kernels that last microseconds: when they may start, and in which order they ask for memory.
#pragma once

// Call it before any access to global memory. From sm90 on, this kernel's launch overlaps the end of the one before.
// runtime/replay.py is the host's side.
__device__ inline void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// Raises a profiler's event, which does nothing else, but ptxas moves no instruction across it. Left alone, ptxas
// waits for one load before it has asked for the next, and each such wait is a round trip to L2.
__device__ inline void keep_order() { asm volatile("pmevent 0;" ::: "memory"); }
