// Reads and writes strided arrays of any float type as runs of f32.
// Positions count elements in row-major order, so a run may cross rows.
#pragma once

#include "core/array.hpp"
#include "core/sizes.hpp"

namespace nyb {

// The array's own memory where the run lies there as aligned f32; otherwise null.
float* floats_in_place(const Array& array, Range run);

// Returns the run in place if it can, and otherwise in `buffer`.
const float* read_floats(const Array& array, Range run, float* buffer);

void write_floats(const Array& array, Range run, const float* values);

}  // namespace nyb
