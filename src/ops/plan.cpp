#include "ops/plan.hpp"

namespace nyb {

int64_t Plan::workspace_bytes() const {
  const int64_t bytes = schedule_->workspace_bytes();
  return bytes == 0 ? 0 : bytes + kCacheLineBytes;
}

std::byte* Plan::admit(const Operands& operands, std::span<std::byte> workspace) const {
  if (operands.weights.desc() != weights_) {
    fail("the weights are ", operands.weights.desc(), "; this plan is for ", weights_);
  }
  check_(operands, rows_);
  operands.out.require_floats();
  operands.out.require_distinct_elements();
  const auto needed = static_cast<size_t>(workspace_bytes());
  if (workspace.size() < needed) fail("the workspace has ", workspace.size(), " bytes; this plan needs ", needed);

  const Array scratch("the workspace", workspace.first(needed));
  const Array weights = operands.weights.memory("the weights");
  operands.out.require_apart_from(scratch);
  for (const Array* input : {&operands.input, &weights, operands.bias}) {
    if (input == nullptr) continue;
    operands.out.require_apart_from(*input);
    scratch.require_apart_from(*input);
  }
  return needed == 0 ? nullptr : workspace.data() + (-reinterpret_cast<uintptr_t>(workspace.data()) % kCacheLineBytes);
}

void Plan::run(const Operands& operands, std::span<std::byte> workspace, const Threads& threads) const {
  std::byte* aligned = admit(operands, workspace);
  const int shares = std::min(threads.count(), most_shares());
  for (int64_t phase = 0; phase < phases(); ++phase) {
    alignas(kCacheLineBytes) std::atomic<int64_t> dealt = 0;
    threads.run(shares, [&](int share) { schedule_->run(operands, aligned, {phase, share, shares, &dealt}); });
  }
}

void Plan::run_share(const Operands& operands, std::span<std::byte> workspace, int64_t phase, int share,
                     int shares) const {
  if (phase < 0 || phase >= phases()) fail<NYB_ERROR_INDEX>("there is no phase ", phase, " among ", phases());
  if (share < 0 || share >= shares) fail<NYB_ERROR_INDEX>("there is no share ", share, " among ", shares);
  std::byte* aligned = admit(operands, workspace);
  if (share >= most_shares()) return;
  const DefaultFloatMode mode;
  schedule_->run(operands, aligned, {phase, share, std::min(shares, most_shares())});
}

void Plan::run_once(const Operands& operands, const Threads& threads) const {
  const auto bytes = static_cast<size_t>(workspace_bytes());
  const auto workspace = std::make_unique_for_overwrite<std::byte[]>(bytes);
  run(operands, {workspace.get(), bytes}, threads);
}

}  // namespace nyb
