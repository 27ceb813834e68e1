// What the scheduling code, compiled once, asks of the kernels, compiled per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

#include "nybble/nybble.h"

namespace nyb::cpu {

// The packed layout interleaves this many weight rows. See panel.hpp.
constexpr int kPanelRows = 16;
// One kernel call computes this many outputs for each activation row.
constexpr int kStripOutputs = 64;
// Activations are prepared, and weights unpacked, in chunks of this depth.
constexpr int kChunkDepth = 256;

struct Strip {
  const std::byte* weights;  // the first panel, or the first row
  bool packed;
  int64_t stride_bytes;  // from panel to panel, or from row to row
  int outputs;           // at most kStripOutputs
  int64_t k;

  const std::byte* activations;  // the first row's first chunk; the other rows' first chunks follow it
  int64_t chunk_stride_bytes;    // from a row's chunk to its next one
  int rows;

  float* sums;  // [rows][kStripOutputs], added to
};

// One way to multiply.
struct Product {
  int chunk_bytes;
  // Turns up to kChunkDepth activations into `planes` adjacent chunks, whose products add up to the row's.
  void (*prepare)(const float* x, int count, int planes, std::byte* chunks);
  void (*multiply)(const Strip& strip);
};

// Everything but `floats` is empty for the float types.
struct Kernels {
  Product floats;
  Product integers;
  int panel_block_bytes;  // one block of each of a panel's rows
  // Fills a panel from `rows` rows of `blocks` blocks.
  void (*pack)(const std::byte* first_row, int rows, int64_t blocks, std::byte* panel);
  // Gives back one row's blocks, from where `panel` points on.
  void (*unpack)(const std::byte* panel, int row, int64_t blocks, std::byte* out);
};

}  // namespace nyb::cpu
