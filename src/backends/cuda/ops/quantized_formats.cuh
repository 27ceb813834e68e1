#pragma once

#include "formats/blocks/coded_format.hpp"

namespace nyb::cuda {

// The block formats that quantize() takes: those of 32 weights, the K formats and IQ4_XS. The others' fast method is a
// search of some kind.
template <class Format>
constexpr bool kHasQuantizer = Coded<Format> && (Format::kGeometry.size == 32 ||
                                                 (Format::kGeometry.size == 256 && Format::kGeometry.groups > 1));

}  // namespace nyb::cuda
