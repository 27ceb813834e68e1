#pragma once

#include <array>
#include <cstdint>
#include <ostream>
#include <span>

#include "nybble/nybble.h"

namespace nyb {

// Row-major extents whose product is known to fit. Seen as a matrix, the last axis is the columns and all the others
// together are the rows.
class Shape {
 public:
  Shape() = default;
  explicit Shape(std::span<const int64_t> extents);

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return extents_[axis]; }
  std::span<const int64_t> extents() const { return {extents_.data(), static_cast<size_t>(rank_)}; }

  int64_t rows() const { return rows_; }
  int64_t columns() const { return rank_ == 0 ? 1 : extents_[rank_ - 1]; }
  int64_t elements() const { return rows_ * columns(); }

  Shape without_last() const { return Shape(extents().first(rank_ - 1)); }
  Shape without_first() const { return Shape(extents().subspan(1)); }
  Shape with_last(int64_t extent) const;
  Shape with_first(int64_t extent) const;
  // The index of the element at `position` in row-major order.
  Shape index_of(int64_t position) const;

  bool operator==(const Shape&) const = default;

 private:
  std::array<int64_t, NYB_MAX_ARRAY_RANK> extents_{};
  int rank_ = 0;
  int64_t rows_ = 1;
};

std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace nyb
