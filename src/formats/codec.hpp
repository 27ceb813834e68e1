#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "nybble/nybble.h"

namespace nyb {

// Converts between floats and a run of whole blocks in the rows layout. Counts are in elements.
struct Codec {
  // False if a value is not finite or is too large for the format. Only the float types then write every value.
  bool (*encode)(const float* values, int64_t count, std::byte* blocks);
  void (*decode)(const std::byte* blocks, int64_t count, float* values);
};

// For one instruction set.
struct Codecs {
  const Codec* (*find)(nyb_format id);
};

// Codecs work on one block per lane, so runs of this many elements keep every lane of every format busy.
constexpr int64_t kCodecRun = 4096;
using RunOfFloats = std::array<float, kCodecRun>;
using RunOfBlocks = std::array<std::byte, kCodecRun * sizeof(float)>;

}  // namespace nyb
