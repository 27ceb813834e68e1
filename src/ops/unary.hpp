#pragma once

#include "core/array.hpp"
#include "runtime/threads.hpp"

namespace nyb {

void unary(nyb_unary_op op, const Array& x, const Array& out, const Threads& threads);

}  // namespace nyb
