// What the code that is compiled once asks of the quantizers, which are compiled for each instruction set.
#pragma once

#include "core/matrix.hpp"

namespace nyb {

// Some searches have a row in each lane. They take this many rows side by side, so that a column is a run of floats
// that starts at a cache line. If there are fewer rows, the last is repeated.
constexpr int kSearchRows = 16;

// Error feedback takes this many columns at a time, which are whole blocks in every format. What all earlier columns
// carry into such a chunk is one matrix product.
constexpr int kFeedbackColumns = 256;

// A chunk of some rows of one matrix, to be quantized column by column as nyb_quantize_options explains. Columns are
// counted in that order, from the chunk's first.
struct FeedbackChunk {
  int count;  // of its columns
  int rows;
  int width;              // how many floats a column has room for
  const float* triangle;  // the chunk's own rows and columns of F
  int64_t triangle_stride;
  const int64_t* order;
  float* columns;        // [count][width]; the errors replace the values
  const float* carried;  // [count][width]
  std::byte* blocks;     // where the first row starts
  int64_t row_bytes;
  std::byte* scratch;
};

// The product of some rows of F and the errors of the first `depth` columns, for panels of kSearchRows rows.
struct CarriedErrors {
  const float* factor;  // the first of those rows
  int64_t factor_stride;
  int64_t count;  // of those rows
  int64_t depth;  // a multiple of kFeedbackColumns
  int64_t panels;
  int64_t panel_floats;  // from one panel's errors or sums to the next one's
  const float* errors;   // [depth][kSearchRows]
  float* sums;           // [count, rounded up to a multiple of 8][kSearchRows]
};

// Whole blocks in the rows layout, as the fast quantizer made them, and their values.
struct BlockRun {
  const float* values;
  int64_t count;
  const float* importance;
  const int64_t* offsets;  // where each block's entries start in the importance
  bool always;             // whether a block whose importance is all 0 is searched without weights, or is left alone
  std::byte* blocks;
  std::byte* scratch;
};

// For one float or block format. The float types have nothing to search for.
struct Quantizer {
  // The fast quantizer. It gives false if a value is not finite or is too large for the format.
  bool (*encode)(const float* values, int64_t count, std::byte* blocks, std::byte* scratch);
  // Replaces the blocks for which the search finds a smaller error.
  void (*improve)(const BlockRun& run) = nullptr;
  void (*encode_with_feedback)(const FeedbackChunk& chunk) = nullptr;
  // How much scratch each of those needs. It starts at a cache line, and may be null if this is 0.
  int64_t scratch_bytes = 0;
};

// One group of each of kSearchRows rows of int4 or int8.
struct AffineGroups {
  int64_t count;
  const float* columns;     // [count][kSearchRows]
  const float* importance;  // [count]
  bool always;              // as in BlockRun
  float* scratch;           // room for 3 * count columns
  QParams* qparams;         // [kSearchRows], as the fast quantizer chose them; the search improves them
};

// Each instruction set exports this.
struct Quantizers {
  const Quantizer* (*find)(nyb_format id);
  void (*improve_affine)(const Coding& coding, const AffineGroups& groups);
  void (*carry_errors)(const CarriedErrors& product);
};

}  // namespace nyb
