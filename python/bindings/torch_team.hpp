// The threads that nybble.torch computes on.
#pragma once

#include <atomic>
#include <chrono>

#include "bindings.hpp"

namespace bindings {

// Shares run on the team of the OpenMP runtime that torch has loaded, since two pools that spin on the same cores ruin
// each other. Without such a runtime they run on the built-in pool.
//
// A parallel region ends only once every thread of the team has been given a processor, and the others spin until then.
// Where another program is busy, that can cost each region a time slice, which is a hundred times a small product. So
// the team measures those stalls. When they add up, it counts as crowded for a while. Small operations then stay on
// the calling thread, and others go to the built-in pool, which waits for no thread that has not started. The runtime
// is made to sleep in torch's own regions.
class TorchTeam {
 public:
  // For GNU's runtime, which torch has on Linux: the address of its GOMP_parallel, and how many processors it counts.
  // An address of 0 stands for no runtime.
  TorchTeam(uintptr_t gomp_parallel, int processors);
  // For LLVM's runtime on macOS and Intel's on Windows, which share an interface: the addresses of __kmpc_fork_call,
  // kmp_get_blocktime and kmp_set_blocktime.
  TorchTeam(uintptr_t fork_call, uintptr_t get_blocktime, uintptr_t set_blocktime);

  // `count` is torch's number of threads, and `stream` counts only on a GPU. `work` bounds the multiply-adds.
  nyb_threads threads(int32_t count, uintptr_t stream, double work);

 private:
  using Clock = std::chrono::steady_clock;
  using Work = void (*)(void* context);
  using GnuParallel = void (*)(Work, void* context, unsigned threads, unsigned flags);
  using LlvmWork = void (*)(int32_t* thread, int32_t* place_in_team, Work, void* context);
  using LlvmParallel = void (*)(void* location, int32_t arguments, LlvmWork, ...);

  static void parallel_for(void* team, int32_t tasks, nyb_task task, void* context);
  void run_on_every_thread(Work work, void* context) const;
  void count_stall(Clock::duration stall, Clock::time_point now);
  void keep_gnu_runtime_from_spinning(Clock::time_point until) const;
  void let_llvm_runtime_spin(bool may_spin) const;

  GnuParallel gnu_parallel_ = nullptr;
  int processors_ = 0;
  LlvmParallel llvm_parallel_ = nullptr;
  int (*get_blocktime_)() = nullptr;
  void (*set_blocktime_)(int) = nullptr;
  // Concurrent callers may overwrite each other's updates of these, which only blurs an estimate.
  std::atomic<int32_t> size_ = 1;
  std::atomic<Clock::time_point> forgiven_at_{};  // when the stalls so far will no longer count
  std::atomic<Clock::time_point> crowded_until_{};
};

}  // namespace bindings
