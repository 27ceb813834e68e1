#pragma once

#include <pthread.h>

#include <chrono>

#include "bindings.hpp"

namespace bindings {

// Runs Python's signal handlers during a long call, so that Ctrl-C ends it. Only the main thread can.
class Signals {
 public:
  // A should_stop.
  static int32_t poll(void* signals) noexcept {
    auto& self = *static_cast<Signals*>(signals);
    if (pthread_equal(pthread_self(), self.caller_) == 0 || Clock::now() < self.next_) return 0;
    self.next_ = Clock::now() + kInterval;
    if (gettid() != getpid()) return 0;
    const nb::gil_scoped_acquire held;
    self.raised_ = PyErr_CheckSignals() != 0;
    return self.raised_ ? 1 : 0;
  }

  void raise_any() const {
    if (raised_) throw nb::python_error();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kInterval = std::chrono::milliseconds(100);  // taking the GIL may take 5

  pthread_t caller_ = pthread_self();
  Clock::time_point next_ = Clock::now() + kInterval;
  bool raised_ = false;
};

}  // namespace bindings
