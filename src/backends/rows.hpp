// How the devices find rows: in a strided array, and in the bands of a product.
#pragma once

#include "backends/schedule.hpp"

namespace nyb {

// An array's leading axes, merged where they can be, from the innermost. A row's index is taken apart over those before
// `last`, and what is left of it has the stride of that one.
struct RowAxes {
  int64_t columns = 1;
  int last = 0;
  int64_t extents[NYB_MAX_ARRAY_RANK] = {1};
  int64_t strides_bytes[NYB_MAX_ARRAY_RANK] = {};

  static RowAxes of_rows(const Array& array);
  // With a row for each element.
  static RowAxes of_elements(const Array& array);
};

inline int64_t groups_of(const TensorDesc& weights) { return weights.shape.rank() == 3 ? weights.shape[0] : 1; }

// Kernels count rows, columns and groups in an int, with room for padding.
void require_int_extents(const TensorDesc& weights, int64_t rows);

// A band is at most `band_rows` rows of one group.
int64_t most_bands(Grouping grouping, int64_t rows, int64_t groups, int band_rows);
// For three ints a band and, with experts, one for each row and for each group and one more.
int64_t routing_bytes(Grouping grouping, int64_t rows, int64_t groups, int least_band_rows);

}  // namespace nyb
