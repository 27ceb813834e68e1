// The matrix product in error feedback on the CPU, which is most of its work where rows are long. Each sum is one chain
// of FMAs in order of the columns, so its bits do not depend on the tile.
#pragma once

#include "quantize/quantizer.hpp"
#include "simd/simd.hpp"

namespace nyb::NYB_TARGET {

// A tile is this many rows of F by this many panels. Its sums fill half of the vector registers.
constexpr int kCarryRows = kLanes == 1 ? 1 : kLanes == 16 ? 8 : 4;
constexpr int kCarryPanels = kLanes == 16 ? 2 : 1;
// The errors of this many columns stay in the second-level cache while all the rows of F pass over them.
constexpr int64_t kCarryDepth = 2 * kFeedbackColumns;

// Adds the products of the columns from `first` on to the tile that starts at this row of F and this panel.
template <int kPanels>
[[gnu::noinline]] void carry_tile(const CarriedErrors& job, int64_t row, int64_t panel, int64_t first) {
  constexpr int kPanelVectors = kSearchRows / kLanes;
  constexpr int kVectors = kPanels * kPanelVectors;
  constexpr int kLineFloats = 16;
  const auto at = [&](int64_t column, int vector) NYB_INLINE_LAMBDA {
    return (panel + vector / kPanelVectors) * job.panel_floats + column * kSearchRows + vector % kPanelVectors * kLanes;
  };
  const float* rows[kCarryRows];
  F32 tile[kCarryRows][kVectors];
  NYB_UNROLL
  for (int j = 0; j < kCarryRows; ++j) {
    rows[j] = job.factor + smaller(row + j, job.count - 1) * job.factor_stride;
    NYB_UNROLL
    for (int v = 0; v < kVectors; ++v) tile[j][v] = load<F32>(job.sums + at(row + j, v));
  }
  const int64_t end = smaller(first + kCarryDepth, job.depth);
  for (int64_t line = first; line < end; line += kLineFloats) {
    NYB_UNROLL
    for (const float* entries : rows) prefetch<2>(entries + line, 4 * kCarryRows * job.factor_stride);
    NYB_ROLLED
    for (int64_t i = line; i < line + kLineFloats; ++i) {
      F32 errors[kVectors];
      NYB_UNROLL
      for (int v = 0; v < kVectors; ++v) errors[v] = load<F32>(job.errors + at(i, v));
      NYB_UNROLL
      for (int j = 0; j < kCarryRows; ++j) {
        NYB_UNROLL
        for (int v = 0; v < kVectors; ++v) tile[j][v] = fma(splat(rows[j][i]), errors[v], tile[j][v]);
      }
    }
  }
  NYB_UNROLL
  for (int j = 0; j < kCarryRows; ++j) {
    NYB_UNROLL
    for (int v = 0; v < kVectors; ++v) store(job.sums + at(row + j, v), tile[j][v]);
  }
}

inline void carry_errors(const CarriedErrors& job) {
  const int64_t bytes = (job.count + 7) / 8 * 8 * kSearchRows * 4;
  for (int64_t panel = 0; panel < job.panels; ++panel) std::memset(job.sums + panel * job.panel_floats, 0, bytes);
  for (int64_t first = 0; first < job.depth; first += kCarryDepth) {
    for (int64_t row = 0; row < job.count; row += kCarryRows) {
      int64_t panel = 0;
      for (; panel + kCarryPanels <= job.panels; panel += kCarryPanels)
        carry_tile<kCarryPanels>(job, row, panel, first);
      if (panel < job.panels) carry_tile<1>(job, row, panel, first);
    }
  }
}

}  // namespace nyb::NYB_TARGET
