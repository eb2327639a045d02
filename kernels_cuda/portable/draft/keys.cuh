// Finds a request's keys, and holds them in the registers of a block.
//
// With g = lane / 4, key tile t < 8 has key 32 (t / 2) + 4g + 2 (t % 2) in row g, and the next key in row g + 8.
// That gives a lane the scores of four successive keys. The tail tile has key 128 + g in row g, and zeros below.
#pragma once
#include "loads.cuh"
#include "mma.cuh"
#include "params.cuh"

// A request's keys are the first `entries` vectors of its ring buffer, and then the drafted ones.
struct KeyList {
  const uint16_t *ring, *block;
  Index slot, lo, last, positions[kRuns];
  int entries;
  bool is_poisoned;  // the slot or `last` is out of range, so the output is NaN

  __device__ KeyList(const Params& p, int batch)
      : slot(p.slots, p.slot_type, batch), lo(p.lo, p.lo_type, batch), last(p.last, p.last_type, batch) {
    ring = p.ring + first_channel();
    block = p.block + batch * p.block_batch + first_channel();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) positions[run] = Index(p.positions, p.position_type, 32 * run + lane_index());
  }

  __device__ void load_request() {
    slot.load();
    last.load();
    lo.load();
  }

  // Checks what `load_request` loaded, and moves `ring` to the request's slot.
  __device__ void open_slot(const Params& p) {
    is_poisoned = uint64_t(slot.value()) >= uint64_t(p.slot_count) || last.value() < -1;
    entries = is_poisoned ? 0 : min(last.value(), int64_t{kWindow - 1}) + 1;
    ring += uint32_t(slot.low) * p.ring_slot;
  }

  __device__ void load_positions(const Params& p, int run) {
    positions[run].load(!is_poisoned, uint32_t(slot.low) * p.positions_slot);
  }

  // Keys past the end of the list repeat its last vector.
  __device__ const uint16_t* vector(const Params& p, int key) const {
    const bool is_in_ring = key < entries;
    const uint64_t row = uint32_t(is_in_ring ? key : min(key - entries, p.tokens - 1));
    const char* first = reinterpret_cast<const char*>(is_in_ring ? ring : block);
    return reinterpret_cast<const uint16_t*>(first + row * (is_in_ring ? p.ring_entry_bytes : p.block_token_bytes));
  }

  // Returns a bit for each key of a run. A ring entry is visible if its position is in [lo, last].
  __device__ uint32_t visible(const Params& p, int run) const {
    const int key = 32 * run + lane_index();
    const int64_t position = positions[run].value();
    const bool is_in_range = (position >= max(lo.value(), int64_t{0})) & (position <= last.value());
    return __ballot_sync(kAllLanes, (key < entries + p.tokens) & (is_in_range | (key >= entries)));
  }

  __device__ bool has_tail(const Params& p, int index) const { return kWindow + index < entries + p.tokens; }
};

// A warp's channels of 16 keys, as they are loaded. A masked key is read like the rest, which saves waiting for
// its position.
struct LoadedTile {
  Chunk chunks[2][2];

  __device__ void load(const Params& p, const KeyList& list, int tile) {
    const int g = lane_index() / 4;
#pragma unroll
    for (int half = 0; half < (tile == kTailTile ? 1 : 2); ++half) {
      const int key = tile == kTailTile ? kWindow + g : tile / 2 * 32 + 4 * g + tile % 2 * 2 + half;
      const uint16_t* from = list.vector(p, key);
      chunks[half][0].ld_global(from);
      chunks[half][1].ld_global(from + 32);
    }
  }
};

// Packs two values that T holds exactly. It is volatile, or the compiler would put it off and keep both in registers.
template <class T>
__device__ inline uint32_t pack_exact(float low, float high) {
  static_assert(kIsBf16OrFp16<T>, "pack_exact takes bf16 or fp16");
  uint32_t pair;
  if constexpr (kIsBf16<T>) asm volatile("prmt.b32 %0, %1, %2, 0x7632;" : "=r"(pair) : "f"(low), "f"(high));
  else asm volatile("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// A loaded tile as A operands: first as keys, [keys, channels], and after `transpose` as values, [channels, keys].
template <class T>
struct KeyTile {
  uint32_t fragments[kSteps][4];

  // `visible` has a bit for each of this lane's two keys. A masked key becomes zeros.
  __device__ void set_masked(const LoadedTile& loaded, uint32_t visible) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      fragments[i / 4][i % 4] = visible >> i % 2 & 1 ? loaded.chunks[i % 2][i / 8].at[i / 2 % 4] : 0;
  }

  __device__ void gemm_qk(float (&scores)[4], const Chunk (&query)[2]) const {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t* pairs = query[step / 2].at + step % 2 * 2;
      mma<T>(scores, fragments[step], {pairs[0], pairs[1]});
    }
  }

  // An mma with the identity transposes, and leaves the path to shared memory free. Lane p of a quad is left with the
  // keys that quads 2p and 2p + 1 had.
  __device__ void transpose() {
    const int g = lane_index() / 4;
    const uint32_t diagonal = g / 2 == quad_lane() ? pack<T>(1 - g % 2, g % 2) : 0;
#pragma unroll
    for (auto& a : fragments) {
      float c[2][4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) mma<T>(c[i], {diagonal, 0, 0, diagonal}, {a[2 * i], a[2 * i + 1]});
#pragma unroll
      for (int i = 0; i < 4; ++i) a[i] = pack_exact<T>(c[i % 2][i / 2], c[i % 2][i / 2 + 2]);
    }
  }
};
