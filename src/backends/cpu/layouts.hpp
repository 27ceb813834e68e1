// Which kernels and layouts a format has, and the size of the packed one.
#pragma once

#include "backends/cpu/kernels.hpp"
#include "core/tensor_desc.hpp"

namespace nyb::cpu {

// For the active instruction set. Refuses a format that cannot be computed on.
const Kernels& kernels_for(const Format& format);

bool has_layout(const Format& format, nyb_layout layout);

Steps steps_of(const TensorDesc& desc);

// The size of a band of the packed layout.
int64_t panel_bytes(const TensorDesc& desc);

}  // namespace nyb::cpu
