#pragma once

#include "core/tensor.hpp"
#include "runtime/stop.hpp"

namespace nyb {

// A search that an accelerator runs, with all of its operands there. nyb_quantize_options explains them. The shapes,
// the importance and the order have been checked, but not the values or the factor's entries.
struct SearchJob {
  const Array& values;
  const Tensor& target;  // not empty, and in the rows layout
  const Stop& stop;

  // Without feedback: K entries, or K for each matrix. Without `always`, what has no importance is not searched.
  std::span<const float> importance{};
  bool always = true;

  const float* factor = nullptr;
  const int64_t* order = nullptr;
};

}  // namespace nyb
