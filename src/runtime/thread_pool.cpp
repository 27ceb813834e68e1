#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>

#include "runtime/system.hpp"
#include "runtime/threads.hpp"

namespace nyb::thread_pool {
namespace {

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Lets threads wait for a condition on sequentially consistent atomics. Waking a sleeper takes longer than a small
// product does, so a waiter stays awake for a while before it sleeps.
class WaitingRoom {
 public:
  // A waiter that is not urgent soon offers its processor to others. A busy program that takes the offer keeps it for
  // a whole time slice, which nobody misses in an idle worker, but which would hold up the caller.
  explicit WaitingRoom(bool urgent) : urgent_(urgent) {}

  template <class Condition>
  void wait(Condition ready) {
    constexpr auto kSpin = std::chrono::microseconds(20);
    constexpr auto kStayAwake = std::chrono::microseconds(300);
    const auto start = std::chrono::steady_clock::now();
    for (auto now = start; now - start < kStayAwake; now = std::chrono::steady_clock::now()) {
      for (int i = 0; i < 16; ++i) {
        if (ready()) return;
        relax();
      }
      if (!urgent_ && now - start > kSpin) std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wakeup_.wait(lock, ready);
    --sleepers_;
  }

  // Call after making the condition true.
  void wake(int count) {
    if (sleepers_ == 0) return;
    { const std::lock_guard lock(mutex_); }  // a waiter is now either before its last check or asleep
    if (count >= sleepers_) return wakeup_.notify_all();
    for (int i = 0; i < count; ++i) wakeup_.notify_one();
  }

 private:
  bool urgent_;
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wakeup_;
};

class Pool {
 public:
  void reserve(int workers) {
    if (workers_ >= workers) return;
    const std::lock_guard lock(growing_);
    // Where the system refuses a thread, those that exist take its tasks.
    while (workers_ < workers && os::start_thread(serving_)) ++workers_;
  }

  bool try_run(int tasks, nyb_task task, void* context) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    task_ = task;
    context_ = context;
    unfinished_.store(tasks - 1, std::memory_order_relaxed);
    unclaimed_ = tasks - 1;
    idle_workers_.wake(tasks - 1);
    task(context, 0);
    run_unclaimed();  // rather than wait for a worker that is slow to wake
    caller_.wait([&] { return unfinished_ == 0; });
    busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  static void serve(void* pool) {
    auto& self = *static_cast<Pool*>(pool);
    for (;;) {
      self.idle_workers_.wait([&] { return self.unclaimed_ > 0; });
      self.run_unclaimed();
    }
  }

  // A job cannot end while one of its tasks is claimed, so task_ and context_ are stable after a claim.
  void run_unclaimed() {
    for (int index = unclaimed_; index > 0;) {
      if (!unclaimed_.compare_exchange_weak(index, index - 1)) continue;
      task_(context_, index);
      if (--unfinished_ == 0) caller_.wake(1);
      index = unclaimed_;
    }
  }

  alignas(kCacheLineBytes) std::atomic<int> unclaimed_ = 0;  // tasks 1 to unclaimed_ have no thread yet
  nyb_task task_ = nullptr;
  void* context_ = nullptr;
  alignas(kCacheLineBytes) std::atomic<int> unfinished_ = 0;
  WaitingRoom caller_{/*urgent=*/true};
  alignas(kCacheLineBytes) std::atomic<bool> busy_ = false;
  std::atomic<int> workers_ = 0;
  std::mutex growing_;
  os::Routine serving_{serve, this};
  WaitingRoom idle_workers_{/*urgent=*/false};
};

// The pool is never destroyed: its workers run until the process ends. The child of a fork has none of them, and may
// have inherited a held lock, so it abandons the pool and makes another.
std::atomic<Pool*> current_pool = nullptr;
std::atomic<int> chosen_size = 0;
std::atomic<int> known_default = 0;  // a forked child resets it, since a server's workers often pin themselves
[[maybe_unused]] const bool kWatchesForks = os::call_after_fork([] {
  current_pool = nullptr;
  known_default = 0;
});

Pool& pool() {
  Pool* existing = current_pool;
  if (existing != nullptr) return *existing;
  auto made = std::make_unique<Pool>();
  return current_pool.compare_exchange_strong(existing, made.get()) ? *made.release() : *existing;
}

int default_size() {
  const char* setting = std::getenv("NYBBLE_NUM_THREADS");
  if (setting == nullptr || *setting == 0) return std::min(os::useful_threads(), kMaxThreads);
  const std::string_view text = setting;
  const char* end = setting + text.size();
  int threads = 0;
  if (std::from_chars(setting, end, threads).ptr != end || threads < 1 || threads > kMaxThreads) {
    fail("NYBBLE_NUM_THREADS is ", quote(text), "; it must be a whole number from 1 to ", kMaxThreads);
  }
  return threads;
}

}  // namespace

int size() {
  if (chosen_size != 0) return chosen_size;
  if (known_default == 0) known_default = default_size();
  return known_default;
}

void set_size(int threads) {
  if (threads < 1 || threads > kMaxThreads) fail("the thread count is ", threads, "; it must be 1 to ", kMaxThreads);
  chosen_size = threads;
}

void reserve(int tasks) {
  if (tasks > 1) pool().reserve(tasks - 1);
}

void run(int tasks, nyb_task task, void* context) {
  reserve(tasks);
  if (tasks > 1 && pool().try_run(tasks, task, context)) return;
  for (int index = 0; index < tasks; ++index) task(context, index);
}

}  // namespace nyb::thread_pool
