// How kernels address activations.
#pragma once
#include <cstdint>

// A [batch, seq, heads, dim] tensor whose last axis is dense. Strides count elements. Mirrors `Rows` in kernel.py.
struct Rows {
  void* data;
  int64_t batch, token, head;

  template <class T>
  __device__ T* at(int b, int t, int h) const {
    return static_cast<T*>(data) + (b * batch + t * token + h * head);
  }
};
