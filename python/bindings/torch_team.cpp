#include "torch_team.hpp"

#ifndef _WIN32
#include <sys/resource.h>
#endif

#include <algorithm>
#include <future>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

namespace bindings {
namespace {

using namespace std::chrono_literals;

// Waking a thread takes less than this, and a time slice takes more.
constexpr auto kLeastStall = 500us;
// A stall is forgiven after this many times its length without one. So stalls add up only while they take more than a
// quarter of the time.
constexpr int kStallWeight = 3;
constexpr auto kMostStalls = kStallWeight * 15ms;
// Trying the team again costs about 20 ms of stalls if the other program is still busy, which is 2% of this.
constexpr auto kCrowdedFor = 1s;
// One row of this size takes a thread about 200 microseconds. Sharing less saves less than the wait for a worker that
// loses its processor in the middle of a share.
constexpr double kLeastWorkInACrowd = 4 << 20;
constexpr int kMostSleepers = 64;

// The place in the source that a compiler would tell LLVM's runtime of, which calls this ident_t.
struct SourceLocation {
  int32_t reserved = 0;
  int32_t flags = 2;  // KMP_IDENT_KMPC, the interface for C
  int32_t more_reserved[2] = {};
  const char* text = ";nybble;parallel_for;0;0;;";
};

template <class Function>
Function function_at(uintptr_t address) {
  return reinterpret_cast<Function>(address);  // NOLINT(performance-no-int-to-ptr)
}

// GNU's runtime ends the process if it cannot start a thread, so twice as many are tried first. Under a limit on
// memory, their stacks would take what the program may need.
bool has_room_for_threads(int count) {
#ifndef _WIN32
  for (const auto resource : {RLIMIT_DATA, RLIMIT_AS}) {
    if (rlimit limit{}; getrlimit(resource, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY) return false;
  }
#endif
  std::vector<std::thread> threads;
  std::promise<void> ending;
  const std::shared_future<void> ended = ending.get_future();
  bool has_room = true;
  try {
    for (int i = 0; i < 2 * count; ++i) threads.emplace_back([ended] { ended.wait(); });
  } catch (const std::exception&) {
    has_room = false;
  }
  ending.set_value();
  for (std::thread& thread : threads) thread.join();
  return has_room;
}

}  // namespace

TorchTeam::TorchTeam(uintptr_t gomp_parallel, int processors)
    : gnu_parallel_(function_at<GnuParallel>(gomp_parallel)), processors_(processors) {}

TorchTeam::TorchTeam(uintptr_t fork_call, uintptr_t get_blocktime, uintptr_t set_blocktime)
    : llvm_parallel_(function_at<LlvmParallel>(fork_call)),
      get_blocktime_(function_at<int (*)()>(get_blocktime)),
      set_blocktime_(function_at<void (*)(int)>(set_blocktime)) {}

nyb_threads TorchTeam::threads(int32_t count, uintptr_t stream, double work) {
  if (gnu_parallel_ == nullptr && llvm_parallel_ == nullptr) return on_stream(stream);
  size_ = count;
  const bool is_crowded = Clock::now() < crowded_until_.load();
  if (llvm_parallel_ != nullptr) let_llvm_runtime_spin(!is_crowded);
  if (is_crowded) {
    if (work < kLeastWorkInACrowd) return {sizeof(nyb_threads), 1, nullptr, nullptr, to_pointer(stream)};
    // A pool of more threads than torch may use would only add to the crowd.
    if (nybble::get_num_threads() <= count) return on_stream(stream);
  }
  return {sizeof(nyb_threads), count, parallel_for, this, to_pointer(stream)};
}

void TorchTeam::parallel_for(void* team, int32_t tasks, nyb_task task, void* context) {
  struct Job {
    nyb_task task;
    void* context;
    int32_t tasks;
    std::atomic<int32_t> next = 0;
    std::thread::id caller = std::this_thread::get_id();
    Clock::duration caller_worked{};
  } shared{task, context, tasks};
  const auto work = [](void* given) {
    Job& job = *static_cast<Job*>(given);
    const auto began = Clock::now();
    for (int32_t index = job.next++; index < job.tasks; index = job.next++) job.task(job.context, index);
    if (std::this_thread::get_id() == job.caller) job.caller_worked = Clock::now() - began;
  };

  auto& self = *static_cast<TorchTeam*>(team);
  const auto start = Clock::now();
  self.run_on_every_thread(work, &shared);
  const auto end = Clock::now();
  // A thread that never lost its processor may still take twice as long as the caller over its shares.
  const auto stall = end - start - 2 * shared.caller_worked;
  if (stall > kLeastStall) self.count_stall(stall, end);
}

// The team has its usual size, since a runtime may restart threads whenever that changes.
void TorchTeam::run_on_every_thread(Work work, void* context) const {
  if (gnu_parallel_ != nullptr) return gnu_parallel_(work, context, 0, 0);
  static SourceLocation location;
  const LlvmWork call = [](int32_t* /*thread*/, int32_t* /*place_in_team*/, Work given, void* its) { given(its); };
  llvm_parallel_(&location, 2, call, work, context);
}

void TorchTeam::count_stall(Clock::duration stall, Clock::time_point now) {
  if (now < crowded_until_.load()) return;
  // One stall is never enough, however long: the process may have been stopped, or the team may have just started.
  const auto weight = std::min<Clock::duration>(kStallWeight * stall, kMostStalls / 2);
  const auto forgiven_at = std::max(forgiven_at_.load() + stall, now) + weight;
  forgiven_at_ = forgiven_at;
  if (forgiven_at - now <= kMostStalls) return;
  crowded_until_ = now + kCrowdedFor;
  if (gnu_parallel_ != nullptr) keep_gnu_runtime_from_spinning(now + kCrowdedFor);
}

// libgomp reads its wait policy only when it is loaded. But while it has more threads than processors, it spins 100
// times at a barrier and not 300,000, as its manual says under GOMP_SPINCOUNT. So a thread starts a second team, which
// sleeps and ends with it.
void TorchTeam::keep_gnu_runtime_from_spinning(Clock::time_point until) const {
  const int sleepers = std::max(processors_ - size_, 0) + 1;
  if (sleepers > kMostSleepers) return;
  try {
    std::thread([parallel = gnu_parallel_, sleepers, until] {
      if (!has_room_for_threads(sleepers)) return;
      parallel([](void* /*context*/) {}, nullptr, sleepers + 1, 0);
      std::this_thread::sleep_until(until);
    }).detach();
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): without a thread, torch's regions stay slow
  }
}

// The blocktime is how long a team spins before it sleeps, 200 ms by default. It belongs to the thread that starts the
// team, so each caller gets its own back at its first operation after the crowd has gone.
void TorchTeam::let_llvm_runtime_spin(bool may_spin) const {
  thread_local std::optional<int> usual_blocktime;
  if (may_spin && usual_blocktime) {
    set_blocktime_(*usual_blocktime);
    usual_blocktime.reset();
  } else if (!may_spin && !usual_blocktime) {
    usual_blocktime = get_blocktime_();
    set_blocktime_(0);
  }
}

}  // namespace bindings
