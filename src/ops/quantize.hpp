// Between tensors and floats.
#pragma once

#include "core/tensor.hpp"
#include "ops/search.hpp"
#include "runtime/threads.hpp"

namespace nyb {

// `which` has NYB_CHOOSE_ bits; the rest is kept from `given`.
Scaling choose_scaling(const Array& values, const Format& format, Scaling given, int which, const Threads& threads);

void quantize(const Array& values, const Tensor& target, const QuantizeOptions& options, const Threads& threads);
void dequantize(const Tensor& tensor, const Array& out, const Threads& threads);
double relative_error(const Tensor& tensor, const Array& values, const Threads& threads);

}  // namespace nyb
