// What all products share: walking a strip in tiles, and fetching its weights.
#pragma once

#include "backends/cpu/kernels.hpp"
#include "simd/simd.hpp"

namespace nyb::NYB_TARGET {

using cpu::kChunkDepth;
using cpu::kStripOutputs;
using cpu::Strip;

constexpr int kStripVectors = kStripOutputs / kLanes;

NYB_INLINE int vectors_of(const Strip& strip) { return (strip.outputs + kLanes - 1) / kLanes; }

NYB_INLINE bool is_packed(const Strip& strip) { return strip.matrix->layout == NYB_LAYOUT_PACKED; }

// For a format whose chunks are all kChunkDepth deep, but for the last.
NYB_INLINE int chunk_depth(const Strip& strip, int64_t first) {
  return static_cast<int>(smaller<int64_t>(kChunkDepth, strip.k - first));
}

template <class Chunk>
NYB_INLINE const Chunk* chunk_at(const Strip& strip, int64_t chunk) {
  return reinterpret_cast<const Chunk*>(strip.activations + chunk * strip.chunk_stride_bytes);
}

template <int kRows, int kVectors, class Visit>
NYB_INLINE void visit_last_rows(int row, int rows_left, int vector, Visit& visit) {
  if constexpr (kRows > 0) {
    if (rows_left == kRows) return visit.template operator()<Tile{kRows, kVectors}>(row, vector);
    visit_last_rows<kRows - 1, kVectors>(row, rows_left, vector, visit);
  }
}

// Calls visit<tile>(first row, first vector) to cover rows x vectors with kTile, and its edges with smaller tiles.
template <Tile kTile, class Visit>
NYB_INLINE void for_each_tile(int rows, int vectors, Visit visit, int vector = 0) {
  for (; vector + kTile.vectors <= vectors; vector += kTile.vectors) {
    int row = 0;
    for (; row + kTile.rows <= rows; row += kTile.rows) visit.template operator()<kTile>(row, vector);
    visit_last_rows<kTile.rows - 1, kTile.vectors>(row, rows - row, vector, visit);
  }
  if constexpr (kTile.vectors > 1) for_each_tile<Tile{kTile.rows, 1}>(rows, vectors, visit, vector);
}

// A tile of a strip's sums, held in registers for as long as this lives.
template <Tile kTile>
class TileSums {
 public:
  NYB_INLINE TileSums(const Strip& strip, int row, int vector)
      : first_(static_cast<float*>(strip.sums) + row * kStripOutputs + vector * kLanes) {
    NYB_UNROLL
    for (int i = 0; i < kCount; ++i) sums_[i] = load<F32>(home(i));
  }
  TileSums(const TileSums&) = delete;
  TileSums& operator=(const TileSums&) = delete;
  NYB_INLINE ~TileSums() {
    NYB_UNROLL
    for (int i = 0; i < kCount; ++i) store(home(i), sums_[i]);
  }

  NYB_INLINE void add_product(int row, int vector, F32 a, F32 b) {
    F32& sum = sums_[row * kTile.vectors + vector];
    sum = fma(a, b, sum);
  }

 private:
  static constexpr int kCount = kTile.rows * kTile.vectors;

  NYB_INLINE float* home(int i) const {
    return first_ + i / kTile.vectors * kStripOutputs + i % kTile.vectors * kLanes;
  }

  float* first_;
  F32 sums_[kCount];
};

// Asks for weights ahead of their use, a few lines at a time, so that memory and arithmetic overlap.
// The addresses may lie past the weights: a prefetch never faults.
struct Lookahead {
  uintptr_t next;
  uintptr_t bytes_per_step;

  // The strip after this one, which follows it in every layout, spread over `steps` steps.
  NYB_INLINE static Lookahead next_strip(const Strip& strip, int64_t steps) {
    return {reinterpret_cast<uintptr_t>(strip.weights) + strip.bytes, static_cast<uintptr_t>(strip.bytes / steps + 1)};
  }

  // A little ahead of a kernel that reads on from `first`.
  NYB_INLINE static Lookahead streaming(const std::byte* first, int64_t bytes_per_step) {
    constexpr int kAheadBytes = 4096;
    return {reinterpret_cast<uintptr_t>(first) + kAheadBytes, static_cast<uintptr_t>(bytes_per_step)};
  }

  // Into the first-level cache for what is needed within a few steps, and otherwise into the second.
  template <int kCacheLevel = 2>
  NYB_INLINE void step() {
    uintptr_t at = 0;
    do {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(next + at), 0, 4 - kCacheLevel);
      at += 64;
    } while (at < bytes_per_step);
    next += bytes_per_step;
  }
};

}  // namespace nyb::NYB_TARGET
