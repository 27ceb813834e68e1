// What the integer and the float product share: walking a strip in tiles, and fetching its weights.
#pragma once

#include "backends/cpu/panel.hpp"

namespace nyb::NYB_TARGET {

using cpu::kChunkDepth;
using cpu::kStripOutputs;
using cpu::Strip;

constexpr int kStripVectors = kStripOutputs / kLanes;

NYB_INLINE int vectors_of(const Strip& strip) { return (strip.outputs + kLanes - 1) / kLanes; }

NYB_INLINE int chunk_depth(const Strip& strip, int64_t first) {
  return static_cast<int>(smaller<int64_t>(kChunkDepth, strip.k - first));
}

template <class Chunk>
NYB_INLINE const Chunk* chunk_at(const Strip& strip, int64_t first) {
  return reinterpret_cast<const Chunk*>(strip.activations + first / kChunkDepth * strip.chunk_stride_bytes);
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
  NYB_INLINE TileSums(float* strip_sums, int row, int vector)
      : first_(strip_sums + row * kStripOutputs + vector * kLanes) {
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

  // The strip after this one, which follows it in both layouts, spread over `steps` steps.
  NYB_INLINE static Lookahead next_strip(const Strip& strip, int64_t steps) {
    const int64_t bytes = strip.stride_bytes * (strip.packed ? kStripOutputs / kPanelRows : kStripOutputs);
    return {reinterpret_cast<uintptr_t>(strip.weights) + bytes, static_cast<uintptr_t>(bytes / steps + 1)};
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

template <Geometry kGeometry>
NYB_INLINE PackedBlock<kGeometry> packed_block(const Strip& strip, int vector, int64_t block) {
  const int output = vector * kLanes;
  return {strip.weights + output / kPanelRows * strip.stride_bytes + block * PanelLayout<kGeometry>::kBytes,
          output % kPanelRows};
}

// One chunk of a strip's weights with a byte for each code, from either layout. It stays in the first-level cache
// while every activation row passes over it.
template <Geometry kGeometry>
struct UnpackedChunk {
  Block<kGeometry> blocks[kChunkDepth / kGeometry.size][kStripVectors];

  // Takes one step of `lookahead` per block and vector.
  template <class Format>
  void fill(const Strip& strip, int64_t first, Lookahead& lookahead) {
    const int64_t first_block = first / kGeometry.size;
    const int count = chunk_depth(strip, first) / kGeometry.size;
    for (int vector = 0; vector < vectors_of(strip); ++vector) {
      if (strip.packed) {
        for (int i = 0; i < count; ++i) {
          lookahead.step();
          packed_block<kGeometry>(strip, vector, first_block + i).unpack(blocks[i][vector]);
        }
      } else {
        const LaneOffsets lanes(strip.stride_bytes, strip.outputs, int64_t{vector} * kLanes);
        for (int i = 0; i < count; ++i) {
          lookahead.step();
          Format::read({strip.weights + (first_block + i) * Format::kBytes, lanes}, blocks[i][vector]);
        }
      }
    }
  }

  // Replaces the codes by their entries in the format's table.
  void look_up(const Strip& strip, int64_t first) {
    for (int i = 0; i < chunk_depth(strip, first) / kGeometry.size; ++i) {
      for (int vector = 0; vector < vectors_of(strip); ++vector) {
        NYB_UNROLL
        for (U32& quad : blocks[i][vector].quads) quad = entries_of<kGeometry>(quad);
      }
    }
  }
};

}  // namespace nyb::NYB_TARGET
