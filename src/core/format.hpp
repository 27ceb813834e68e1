#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "nybble/nybble.h"

namespace nyb {

// How much room a GGUF type takes. This is all it takes to list and copy one; src/formats knows what the bytes mean.
struct Format {
  nyb_format id;
  const char* name;
  int block_size;
  int block_bytes;

  bool is_quantized() const { return block_size > 1; }
  int64_t bytes(int64_t elements) const { return elements / block_size * block_bytes; }
};

std::span<const Format> all_formats();
const Format& format_of(nyb_format id);
// Ignores letter case; null for an unknown name.
const Format* find_format(std::string_view name);

}  // namespace nyb
