// Where a tensor's blocks lie in each layout, and moving them between layouts.
#pragma once

#include "backends/cpu/kernels.hpp"
#include "core/sizes.hpp"
#include "core/tensor.hpp"
#include "runtime/threads.hpp"

namespace nyb::cpu {

// For the active instruction set. Refuses a format that cannot be computed on.
const Kernels& kernels_for(const Format& format);

int64_t panel_bytes(const Format& format, int64_t k);
int64_t packed_bytes(const Format& format, const Shape& shape);

// Copies `blocks` of the tensor, counted in row-major order, into `out` as the rows layout has them.
void copy_blocks(const Tensor& tensor, Range blocks, std::byte* out);

// The tensors have one format and shape.
void copy(const Tensor& source, const Tensor& target, const Threads& threads);

}  // namespace nyb::cpu
