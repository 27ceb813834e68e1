#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "nybble/nybble.h"

namespace nyb {

// How much room a type takes. This is all it takes to list and copy one; src/formats knows what the bytes mean.
struct Format {
  nyb_format id;
  const char* name;
  int block_size;
  int block_bytes;
  nyb_family family = block_size > 1 ? NYB_FAMILY_BLOCKS : NYB_FAMILY_PLAIN;
  int code_bits = 0;  // these two describe the affine formats
  bool is_signed = true;

  bool is_quantized() const { return family != NYB_FAMILY_PLAIN; }
  // A scale for each group, or one for the tensor, in place of blocks.
  bool is_affine() const { return code_bits > 0; }
  bool is_float() const { return id == NYB_F32 || id == NYB_F16 || id == NYB_BF16; }
  bool in_gguf() const { return id < NYB_BOOL; }
  // Not for the affine formats.
  int64_t bytes(int64_t elements) const { return elements / block_size * block_bytes; }
};

std::span<const Format> all_formats();
const Format& format_of(nyb_format id);
// Ignores letter case; null for an unknown name.
const Format* find_format(std::string_view name);

}  // namespace nyb
