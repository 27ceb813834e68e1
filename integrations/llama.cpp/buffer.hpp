// The buffer type in which llama.cpp places the weights that nybble multiplies.
#pragma once

#include <ggml-backend-impl.h>

#include "weight.hpp"

namespace nybble::llama {

// The name by which llama.cpp shows both the buffer type and the back end. With "CPU" in it, llama-bench prints the
// columns for a CPU.
constexpr const char* kName = "CPU_NYBBLE";

// Its device and context are for the caller to set.
ggml_backend_buffer_type& buffer_type();

// The packed weight that a tensor is, or is a view of. Null if none.
Weight* weight_under(const ggml_tensor* tensor);

// To be called after each product. The first on each buffer tells the user.
void report_product(const ggml_tensor& weights);

}  // namespace nybble::llama
