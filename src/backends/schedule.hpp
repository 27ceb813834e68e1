// The interface between the operations, which validate, and a back end, which computes.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "core/array.hpp"
#include "core/tensor.hpp"

namespace nyb {

struct Operands {
  const Tensor& weights;
  const Array& input;  // x, or ids
  const Array* bias;
  const Array& out;
};

struct Share {
  int64_t phase;
  int index;
  int count;
  // A counter from 0 that the phase's shares have in common, for dealing out work to whichever is free first. Null
  // where the caller runs the shares, which then divide all of it in advance.
  std::atomic<int64_t>* dealt = nullptr;
};

// How a back end will compute one operation of known sizes: as phases, one after another, each cut into shares that
// are independent of one another.
class Schedule {
 public:
  Schedule() = default;
  Schedule(const Schedule&) = delete;
  Schedule& operator=(const Schedule&) = delete;
  virtual ~Schedule() = default;

  // The most shares that a phase may be cut into.
  virtual int most_shares() const = 0;
  virtual int64_t phases() const = 0;
  virtual int64_t workspace_bytes() const = 0;

  // The operands are valid, and the workspace starts at a cache line. Allocates nothing and cannot fail.
  virtual void run(const Operands& operands, std::byte* workspace, const Share& share) const = 0;
};

}  // namespace nyb
