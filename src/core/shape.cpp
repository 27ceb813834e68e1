#include "core/shape.hpp"

#include "core/sizes.hpp"

namespace nyb {

Shape::Shape(std::span<const int64_t> extents) : rank_(static_cast<int>(extents.size())) {
  if (extents.size() > extents_.size()) fail("rank ", extents.size(), " is too high; the limit is ", extents_.size());
  std::ranges::copy(extents, extents_.begin());
  int64_t bound = 1;  // a zero must not hide other extents whose product overflows
  for (int axis = 0; axis < rank_; ++axis) {
    if (extents_[axis] < 0) fail("shape ", *this, " has a negative extent");
    bound = checked_product(bound, std::max<int64_t>(extents_[axis], 1));
    if (axis < rank_ - 1) rows_ *= extents_[axis];
  }
}

Shape Shape::with_last(int64_t extent) const {
  std::array<int64_t, NYB_MAX_ARRAY_RANK + 1> longer{};
  std::ranges::copy(extents(), longer.begin());
  longer[rank_] = extent;
  return Shape(std::span(longer).first(rank_ + 1));
}

Shape Shape::with_first(int64_t extent) const {
  std::array<int64_t, NYB_MAX_ARRAY_RANK + 1> longer{extent};
  std::ranges::copy(extents(), longer.begin() + 1);
  return Shape(std::span(longer).first(rank_ + 1));
}

Shape Shape::index_of(int64_t position) const {
  auto index = extents_;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    index[axis] = position % extents_[axis];
    position /= extents_[axis];
  }
  return Shape(std::span(index).first(rank_));
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) out << (axis > 0 ? ", " : "") << shape[axis];
  return out << ']';
}

}  // namespace nyb
