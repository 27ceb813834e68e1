// The operations that need no plan. Each checks its operands, moves them where they are needed, and calls a back end.
#pragma once

#include "backends/cpu/operations.hpp"
#include "ops/describe.hpp"

namespace nyb {

// tensors.cpp makes tensors, views them, and moves their rows.
Tensor zero_tensor(const TensorDesc& desc, const Threads& threads);
Tensor wrap_tensor(const TensorDesc& desc, std::span<std::byte> memory, Access access);
Tensor wrap_array(const Array& values);
Tensor slice_tensor(const Tensor& tensor, int64_t first, int64_t count);
Tensor index_tensor(const Tensor& tensor, int64_t index);
void copy_tensor(const Tensor& source, const Tensor& target, const Threads& threads);
void take_rows(const Tensor& source, const Array& indices, const Tensor& target, const Threads& threads);
void join_tensors(std::span<const Tensor* const> sources, const Tensor& target, const Threads& threads);

// nyb_quantize_options explains the fields.
struct QuantizeOptions {
  nyb_method method = NYB_METHOD_FAST;
  std::optional<Array> importance;
  std::optional<Array> feedback;
  std::optional<Array> order;
  Stop stop;
};

// search.cpp checks them. This tells whether they call for a search, and refuses those that make no sense for the
// target.
bool needs_search(const QuantizeOptions& options, const TensorDesc& target);
// Gives K entries, or K for each matrix. They are all 1 if the caller gave none.
std::vector<float> checked_importance(const std::optional<Array>& importance, const TensorDesc& target,
                                      const Threads& threads);
// The first checks the form of a factor on any device. The second checks the entries too, of one on the CPU.
const float* factor_in_place(const Array& feedback, const TensorDesc& target);
const float* checked_factor(const Array& feedback, const TensorDesc& target, const Threads& threads);
std::vector<int64_t> checked_order(const Array& anywhere, const TensorDesc& target, const Threads& threads);

// quantize.cpp converts between tensors and arrays of floats.
void quantize(const Array& values, const Tensor& target, const QuantizeOptions& options, const Threads& threads);
void dequantize(const Tensor& tensor, const Array& out, const Threads& threads);
double relative_error(const Tensor& tensor, const Array& values, const Threads& threads);
// Chooses the scale, the zero point or both, as the NYB_CHOOSE_ bits in `which` say, and keeps the rest of `given`.
Scaling choose_scaling(const Array& values, const Format& format, Scaling given, int which, const Threads& threads);

// affine.cpp converts int4 and int8 to and from other programs' forms: plain arrays, and MNN's tiles and table.
void from_affine(const cpu::AffineArrays& arrays, const Tensor& target, const Threads& threads);
void to_affine(const Tensor& tensor, const cpu::AffineArrays& arrays, const Threads& threads);
void from_mnn(const Array& tiles, const Array& table, float coef, const Tensor& target, const Threads& threads);
// Gives MNN's coef, the factor by which it has multiplied the table.
float to_mnn(const Tensor& tensor, const Array& tiles, const Array& table, const Threads& threads);
// Gives the bytes of MNN's tiles, and the entries of its table.
std::pair<int64_t, int64_t> mnn_sizes(const TensorDesc& desc);

void unary(nyb_unary_op op, const Array& x, const Array& out, const Threads& threads);

}  // namespace nyb
