#include "backends/cpu/conversions.hpp"
#include "ops/plan.hpp"

namespace nyb {
namespace {

void check_gather(const Operands& operands, int64_t planned_ids) {
  const Array& ids = operands.input;
  if (ids.type().id != NYB_I32 && ids.type().id != NYB_I64) {
    fail<NYB_ERROR_TYPE>("ids has type ", ids.type().name, "; it must be i32 or i64");
  }
  if (ids.shape().elements() != planned_ids) {
    fail("there are ", ids.shape().elements(), " ids; this plan is for ", planned_ids);
  }
  if (operands.bias != nullptr) fail("gather takes no bias");
  operands.out.require_shape(ids.shape().with_last(operands.weights.desc().k()));
}

void check_gather_and_ids(const Operands& operands, int64_t planned_ids) {
  check_gather(operands, planned_ids);
  const int64_t n = operands.weights.desc().n();
  for (int64_t i = 0; i < planned_ids; ++i) {
    const int64_t id = operands.input.integer_at(i);
    if (id < 0 || id >= n) {
      fail<NYB_ERROR_INDEX>("the id at index ", operands.input.shape().index_of(i), " is ", id,
                            "; it must be at least 0 and below the row count, ", n);
    }
  }
}

}  // namespace

Plan Plan::gather(const TensorDesc& weights, int64_t ids, nyb_out_of_range out_of_range, int threads) {
  if (weights.shape.rank() != 2) fail("the weights have shape ", weights.shape, "; gather takes a matrix [N, K]");
  if (ids < 0) fail("the id count is ", ids, "; it must not be negative");
  if (out_of_range < NYB_OUT_OF_RANGE_ERROR || out_of_range > NYB_OUT_OF_RANGE_SKIP) {
    fail("unknown out_of_range ", out_of_range, "; it is error (0), zero (1) or skip (2)");
  }
  return {weights, ids, out_of_range == NYB_OUT_OF_RANGE_ERROR ? check_gather_and_ids : check_gather,
          cpu::schedule_gather(weights, ids, out_of_range == NYB_OUT_OF_RANGE_ZERO, threads)};
}

}  // namespace nyb
