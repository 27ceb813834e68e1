#include "backends/cpu/affine_matrix.hpp"

namespace nyb::cpu {

void AffineMatrix::get_lines(int64_t row, Range groups, Line* lines) const {
  if (coding().table_width == 0) {
    lines[0] = {coding().scale, 0};
  } else {
    access_.get_lines(matrix_, row, groups.begin, groups.size(), lines);
  }
}

// Only qint32 has codes of several bytes, and it has one group.
void AffineMatrix::encode(int64_t row, Range columns, const float* values, uint8_t* codes) const {
  PieceOfLines lines;
  get_lines(row, groups_of(columns), lines.data());
  for_each_group(columns, [&](int64_t group, Range part) {
    codec().encode(coding(), lines[group], values + part.begin, part.size(), codes + part.begin);
  });
}

void AffineMatrix::decode(int64_t row, Range columns, float* values) const {
  PieceOfLines lines;
  PieceOfCodes codes;
  columns.for_each_piece(kAffinePiece, [&](Range piece) {
    get_lines(row, groups_of(piece), lines.data());
    get_codes(row, piece, codes.data());
    for_each_group(piece, [&](int64_t group, Range part) {
      codec().decode(coding(), lines[group], &codes[part.begin], part.size(), values + part.begin);
    });
    values += piece.size();
  });
}

void AffineMatrix::get_levels(int64_t row, Range columns, float* levels) const {
  PieceOfCodes codes;
  columns.for_each_piece(kAffinePiece, [&](Range piece) {
    get_codes(row, piece, codes.data());
    codec().decode(coding(), {1, 0}, codes.data(), piece.size(), levels + (piece.begin - columns.begin));
  });
}

// All of the patch's bands, and any entries that pad the table after its last row.
void AffineMatrix::clear_padding(const Patch& patch) const {
  if (matrix_.layout == NYB_LAYOUT_ROWS) return;
  const int band_rows = kLayouts[matrix_.layout].band_rows;
  std::memset(matrix_.data + patch.rows.begin / band_rows * matrix_.band_bytes, 0,
              divide_up(patch.rows.size(), band_rows) * matrix_.band_bytes);
  if (matrix_.layout != NYB_LAYOUT_TILES || coding().table_width == 0) return;
  static constexpr Line kNothing{};
  for (int64_t row = patch.rows.end; row % 4 != 0; ++row) {
    for (int64_t group = 0; group < coding().groups; ++group) access_.put_lines(matrix_, row, group, 1, &kNothing);
  }
}

}  // namespace nyb::cpu
