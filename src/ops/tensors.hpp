// Making tensors, and converting them between layouts and to and from floats.
#pragma once

#include <span>

#include "core/tensor.hpp"
#include "runtime/threads.hpp"

namespace nyb {

// Refuses a shape or layout that the format cannot have.
TensorDesc describe_tensor(const Format& format, nyb_layout layout, const Shape& shape);

Tensor allocate_tensor(const TensorDesc& desc);
Tensor wrap_tensor(const TensorDesc& desc, std::span<std::byte> memory, Access access);
void copy_tensor(const Tensor& source, const Tensor& target, const Threads& threads);

void quantize(const Array& values, const Tensor& target, nyb_method method, const Threads& threads);
void dequantize(const Tensor& tensor, const Array& out, const Threads& threads);
double relative_error(const Tensor& tensor, const Array& values, const Threads& threads);

}  // namespace nyb
