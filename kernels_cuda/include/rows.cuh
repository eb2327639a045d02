// How kernels address a [batch, seq, heads, dim] tensor whose last axis is dense.
#pragma once
#include <cstdint>

// Strides count elements.
struct Strides {
  int64_t batch, token, head;

  __device__ int64_t of(int b, int t, int h) const { return b * batch + t * token + h * head; }
};

// A tensor. `at` points to the row of one head of one token.
struct Rows {
  void* data;
  Strides strides;

  template <class T>
  __device__ T* at(int b, int t, int h) const {
    return static_cast<T*>(data) + strides.of(b, t, h);
  }
};
