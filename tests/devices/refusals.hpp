// The check of running out of memory, for any device whose allocator a test can reach.
#pragma once

#include "runner.hpp"

namespace checks {

struct Allocator {
  nyb_device device;
  // Fails the one allocation that follows `granted` others, or none if that is negative.
  std::function<void(int64_t granted)> refuse;
  std::function<int64_t()> live;
};

// Refuses each allocation of each kind of call in turn.
void expect_clean_refusals(const Allocator& allocator);

}  // namespace checks
