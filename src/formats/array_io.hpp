// Reads and writes runs of strided arrays: as they are, or from any float type as f32.
// Positions count elements in row-major order, so a run may cross rows.
#pragma once

#include "core/array.hpp"
#include "core/sizes.hpp"

namespace nyb {

// The array's own memory where the run is contiguous there; otherwise null.
std::byte* elements_in_place(const Array& array, Range run);
// Returns the run in place if it can, and otherwise in `buffer`. Elements have 1, 2 or 4 bytes.
const std::byte* read_elements(const Array& array, Range run, void* buffer);
void write_elements(const Array& array, Range run, const void* elements);
void write_zeros(const Array& array, Range run);

// The array's own memory where the run lies there as aligned f32; otherwise null.
float* floats_in_place(const Array& array, Range run);

// Returns the run in place if it can, and otherwise in `buffer`.
const float* read_floats(const Array& array, Range run, float* buffer);

void write_floats(const Array& array, Range run, const float* values);

}  // namespace nyb
