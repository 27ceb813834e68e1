#pragma once

#include <memory>
#include <span>

#include "backends/schedule.hpp"
#include "runtime/threads.hpp"

namespace nyb {

// An operation with known sizes: its checks, and a back end's schedule. Running it allocates nothing.
class Plan {
 public:
  static Plan matmul(const TensorDesc& weights, int64_t rows, nyb_activations activations, int threads);
  static Plan gather(const TensorDesc& weights, int64_t ids, nyb_out_of_range out_of_range, int threads);

  int most_shares() const { return schedule_->most_shares(); }
  int64_t phases() const { return schedule_->phases(); }
  // Includes room to align a workspace that starts anywhere.
  int64_t workspace_bytes() const;

  void run(const Operands& operands, std::span<std::byte> workspace, const Threads& threads) const;
  void run_share(const Operands& operands, std::span<std::byte> workspace, int64_t phase, int share, int shares) const;
  // With a workspace of its own.
  void run_once(const Operands& operands, const Threads& threads) const;

 private:
  // Checks what is particular to the operation.
  using Check = void (*)(const Operands& operands, int64_t planned_rows);

  Plan(const TensorDesc& weights, int64_t rows, Check check, std::unique_ptr<Schedule> schedule)
      : weights_(weights), rows_(rows), check_(check), schedule_(std::move(schedule)) {}

  // Checks everything, and gives the workspace's first cache line.
  std::byte* admit(const Operands& operands, std::span<std::byte> workspace) const;

  TensorDesc weights_;
  int64_t rows_;
  Check check_;
  std::unique_ptr<Schedule> schedule_;
};

}  // namespace nyb
