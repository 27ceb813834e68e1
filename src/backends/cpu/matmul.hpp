#pragma once

#include <memory>

#include "backends/schedule.hpp"

namespace nyb::cpu {

// `activations` is not auto.
std::unique_ptr<Schedule> schedule_matmul(const TensorDesc& weights, int64_t m, nyb_activations activations,
                                          int threads);

}  // namespace nyb::cpu
