// From arrays of floats to tensors. Shapes and types have been checked.
#pragma once

#include <optional>

#include "core/tensor.hpp"
#include "runtime/threads.hpp"

namespace nyb::cpu {

// The f32 nearest to `scale`, unless that is a subnormal so much smaller that the extreme would be clipped.
float scale_reaching(double scale);

// Gives the positions, in row-major order, of the first block or group that the format cannot hold.
std::optional<Range> quantize(const Array& values, const Tensor& target, const Threads& threads);

// One of them is not finite if any value is not.
struct Extremes {
  float low;
  float high;
};

// Of the values and zero.
Extremes extremes_of(const Array& values, const Threads& threads);

}  // namespace nyb::cpu
