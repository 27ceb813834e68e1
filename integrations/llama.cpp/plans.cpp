#include "plans.hpp"

#include <cstdint>
#include <numeric>

namespace nybble::llama {

Plans::Plans(const nyb_tensor_desc& stack) : stack_(stack), every_id_(stack.shape[0]) {
  std::iota(every_id_.begin(), every_id_.end(), 0);
}

size_t Plans::prepare(Work work, int64_t rows, int threads) {
  if (const nyb_plan* known = find(work, rows, threads, SIZE_MAX)) return nyb_plan_workspace_bytes(known);
  const std::lock_guard lock(adding_);
  if (const nyb_plan* known = find(work, rows, threads, SIZE_MAX)) return nyb_plan_workspace_bytes(known);
  Owned<nyb_plan> plan = make(work, rows, threads);
  Entry& added = entries_.emplace_back();
  added.work = work;
  added.rows = rows;
  added.threads = threads;
  added.plan = std::move(plan);
  std::atomic<Entry*>* link = &chains_[rows % kChains];
  while (*link != nullptr) link = &link->load()->next;
  *link = &added;
  return nyb_plan_workspace_bytes(added.plan.get());
}

const nyb_plan* Plans::find(Work work, int64_t rows, int threads, size_t workspace_bytes) const {
  for (const Entry* entry = chains_[rows % kChains]; entry != nullptr; entry = entry->next) {
    if (entry->work == work && entry->rows == rows && entry->threads >= threads &&
        nyb_plan_workspace_bytes(entry->plan.get()) <= workspace_bytes) {
      return entry->plan.get();
    }
  }
  return nullptr;
}

Owned<nyb_plan> Plans::make(Work work, int64_t rows, int threads) const {
  if (work == Work::kExperts) {
    return create<nyb_plan>(nyb_plan_expert_matmul, &stack_, rows, NYB_OUT_OF_RANGE_ZERO, NYB_ACTIVATIONS_INT8,
                            threads);
  }
  nyb_tensor_desc matrix = stack_;
  matrix.rank = 2;
  matrix.shape[0] = stack_.shape[1];
  matrix.shape[1] = stack_.shape[2];
  matrix.shape[2] = 0;
  if (work == Work::kGather) return create<nyb_plan>(nyb_plan_gather, &matrix, rows, NYB_OUT_OF_RANGE_ERROR, threads);
  return create<nyb_plan>(nyb_plan_matmul, &matrix, rows, NYB_ACTIVATIONS_INT8, threads);
}

}  // namespace nybble::llama
