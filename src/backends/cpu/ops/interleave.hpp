#pragma once

#include <array>

#include "formats/array_io.hpp"
#include "quantize/quantizer.hpp"

namespace nyb::cpu {

// Lays the same columns of up to kSearchRows rows side by side. Column j goes to place_of(j). It is not inlined, so
// that its buffer is off the stack again before a search starts.
template <class PlaceOf>
[[gnu::noinline]] void interleave(const Array& values, Range rows, Range columns, PlaceOf place_of, float* out) {
  const int64_t k = values.shape().columns();
  std::array<float, 256> buffer;  // what so many columns become stays in the first-level cache
  columns.for_each_piece(std::ssize(buffer), [&](Range piece) {
    for (int lane = 0; lane < kSearchRows; ++lane) {
      const float* floats = read_floats(values, piece + std::min(rows.begin + lane, rows.end - 1) * k, buffer.data());
      for (int64_t i = 0; i < piece.size(); ++i) out[place_of(piece.begin + i) * kSearchRows + lane] = floats[i];
    }
  });
}

}  // namespace nyb::cpu
