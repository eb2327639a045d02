// What sets the pace of kernels that last microseconds: when they may start, and in which order they issue their loads.
#pragma once

// Programmatic dependent launch (PDL), from sm90 on: lets the next kernel start, and waits until the previous one has
// finished. A kernel must call it before any access to global memory; what it does earlier overlaps the previous
// kernel. The host's side is runtime/launch.py.
__device__ inline void griddepcontrol_launch_and_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}

// A scheduling fence. `pmevent` only raises a profiler's event, but ptxas moves no instruction across it. Left alone,
// ptxas waits for one load before it has issued the next, and each such wait is a round trip to L2.
__device__ inline void pmevent_fence() { asm volatile("pmevent 0;" ::: "memory"); }
