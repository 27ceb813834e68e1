// The C entry points for matmul and gather, planned or in one call.
#include <optional>

#include "api/boundary.hpp"
#include "ops/plan.hpp"

using namespace nyb;
using namespace nyb::api;

struct nyb_plan {  // NOLINT(readability-identifier-naming)
  Plan plan;
};

namespace {

// Owns the views that Operands refers to.
class CheckedOperands {
 public:
  CheckedOperands(const nyb_tensor* weights, const nyb_array* input, const char* input_name, const nyb_array* bias,
                  const nyb_array* out)
      : weights_(required(weights, "weights").tensor), input_(to_array(input, input_name)), out_(to_array(out, "out")) {
    if (bias != nullptr) bias_ = to_array(bias, "bias");
  }

  explicit CheckedOperands(const nyb_operands& given)
      : CheckedOperands(given.weights, given.input, "the input", given.bias, given.out) {
    if (given.stream != nullptr) fail("the weights are on the CPU, so stream must be NULL");
  }

  Operands get() const { return {weights_, input_, bias_ ? &*bias_ : nullptr, out_}; }

 private:
  const Tensor& weights_;
  Array input_;
  Array out_;
  std::optional<Array> bias_;
};

std::span<std::byte> workspace_of(const nyb_operands& given) {
  return {static_cast<std::byte*>(given.workspace), given.workspace_bytes};
}

// make(threads) gives the plan.
template <class Make>
nyb_status create_plan(nyb_plan** handle, int32_t max_threads, Make make) {
  return create(handle, [&] {
    if (max_threads < 0) fail("max_threads is ", max_threads, "; it must be a count, or 0 for the built-in pool");
    Plan plan = make(max_threads == 0 ? thread_pool::size() : max_threads);
    if (max_threads == 0) thread_pool::reserve(plan.most_shares());
    return plan;
  });
}

}  // namespace

nyb_status nyb_matmul(const nyb_array* x, const nyb_tensor* weights, const nyb_array* bias, nyb_activations activations,
                      const nyb_array* out, const nyb_threads* threads) {
  return guarded([&] {
    const CheckedOperands checked(weights, x, "x", bias, out);
    const Operands operands = checked.get();
    const Threads team = to_threads(threads);
    Plan::matmul(operands.weights.desc(), operands.input.shape().rows(), activations, team.count())
        .run_once(operands, team);
  });
}

nyb_status nyb_gather(const nyb_tensor* weights, const nyb_array* ids, nyb_out_of_range out_of_range,
                      const nyb_array* out, const nyb_threads* threads) {
  return guarded([&] {
    const CheckedOperands checked(weights, ids, "ids", nullptr, out);
    const Operands operands = checked.get();
    const Threads team = to_threads(threads);
    Plan::gather(operands.weights.desc(), operands.input.shape().elements(), out_of_range, team.count())
        .run_once(operands, team);
  });
}

nyb_status nyb_plan_matmul(const nyb_tensor_desc* weights, int64_t rows, nyb_activations activations,
                           int32_t max_threads, nyb_plan** plan) {
  return create_plan(plan, max_threads,
                     [&](int threads) { return Plan::matmul(to_desc(weights), rows, activations, threads); });
}

nyb_status nyb_plan_gather(const nyb_tensor_desc* weights, int64_t ids, nyb_out_of_range out_of_range,
                           int32_t max_threads, nyb_plan** plan) {
  return create_plan(plan, max_threads,
                     [&](int threads) { return Plan::gather(to_desc(weights), ids, out_of_range, threads); });
}

void nyb_plan_destroy(nyb_plan* plan) { delete plan; }

size_t nyb_plan_workspace_bytes(const nyb_plan* plan) { return plan == nullptr ? 0 : plan->plan.workspace_bytes(); }

int64_t nyb_plan_phases(const nyb_plan* plan) { return plan == nullptr ? 0 : plan->plan.phases(); }

nyb_status nyb_run(const nyb_plan* plan, const nyb_operands* operands, const nyb_threads* threads) {
  return guarded([&] {
    const nyb_operands& given = sized(operands, "operands");
    required(plan, "plan").plan.run(CheckedOperands(given).get(), workspace_of(given), to_threads(threads));
  });
}

nyb_status nyb_run_share(const nyb_plan* plan, const nyb_operands* operands, int64_t phase, int32_t share,
                         int32_t shares) {
  return guarded([&] {
    const nyb_operands& given = sized(operands, "operands");
    required(plan, "plan").plan.run_share(CheckedOperands(given).get(), workspace_of(given), phase, share, shares);
  });
}
