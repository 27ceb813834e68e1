// What a tensor may be, and how much room it takes.
#pragma once

#include "core/tensor_desc.hpp"

namespace nyb {

// Refuses a shape, layout, scaling or device that the format cannot have.
TensorDesc describe_tensor(const Format& format, nyb_layout layout, const Shape& shape, Scaling scaling = {},
                           nyb_device device = NYB_CPU, nyb_storage storage = NYB_STORAGE_BUFFER);

// Bit i is set if the format has layout i.
uint32_t layouts_of(const Format& format, nyb_device device = NYB_CPU);

}  // namespace nyb
