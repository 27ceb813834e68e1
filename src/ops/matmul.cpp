#include "backends/cpu/matmul.hpp"

#include "formats/registry.hpp"
#include "ops/plan.hpp"

namespace nyb {
namespace {

nyb_activations resolve(nyb_activations activations, const Format& format) {
  if (activations == NYB_ACTIVATIONS_AUTO) return format.is_quantized() ? NYB_ACTIVATIONS_INT8 : NYB_ACTIVATIONS_FLOAT;
  if (activations == NYB_ACTIVATIONS_FLOAT) return activations;
  if (activations != NYB_ACTIVATIONS_INT8 && activations != NYB_ACTIVATIONS_INT16) {
    fail("unknown activations ", activations, "; they are auto (0), int8 (1), int16 (2) or float (3)");
  }
  if (!format.is_quantized()) {
    fail("integer activations need quantized weights, and these are ", format.name, "; use float or auto");
  }
  return activations;
}

void check_matmul(const Operands& operands, int64_t planned_rows) {
  const TensorDesc& weights = operands.weights.desc();
  const Shape& x = operands.input.shape();
  operands.input.require_floats();
  if (x.rank() == 0 || x.columns() != weights.k()) {
    fail("x has shape ", x, "; for weights ", weights.shape, " its last axis must be ", weights.k());
  }
  if (x.rows() != planned_rows) fail("x has ", x.rows(), " rows; this plan is for ", planned_rows);
  operands.out.require_shape(x.without_last().with_last(weights.n()));
  if (operands.bias != nullptr) {
    operands.bias->require_floats();
    operands.bias->require_shape(weights.shape.without_last());
  }
}

}  // namespace

Plan Plan::matmul(const TensorDesc& weights, int64_t rows, nyb_activations activations, int threads) {
  if (find_codec(*weights.format) == nullptr) refuse_format(*weights.format);
  if (weights.shape.rank() != 2) fail("the weights have shape ", weights.shape, "; matmul takes a matrix [N, K]");
  if (rows < 0) fail("the row count is ", rows, "; it must not be negative");
  checked_product(rows, std::max<int64_t>({weights.n(), weights.k(), 1}));
  return {weights, rows, check_matmul,
          cpu::schedule_matmul(weights, rows, resolve(activations, *weights.format), threads)};
}

}  // namespace nyb
