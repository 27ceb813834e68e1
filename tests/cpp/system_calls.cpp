#include "system_calls.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#endif

#include <algorithm>
#include <filesystem>
#include <new>
#include <thread>
#include <vector>

namespace {

constexpr std::byte kPaint{0xa5};

// A stack grows down, so what was written begins at the first byte that has lost its paint.
int64_t written_below(const void* top, std::span<const std::byte> stack) {
  const auto lowest = std::find_if(stack.begin(), stack.end(), [](std::byte byte) { return byte != kPaint; });
  return static_cast<const std::byte*>(top) - &*lowest;
}

}  // namespace

#ifdef _WIN32
GuardedMemory::GuardedMemory()
    : first_guard_(static_cast<std::byte*>(VirtualAlloc(nullptr, 3 * kBytes, MEM_RESERVE, PAGE_NOACCESS))) {
  if (VirtualAlloc(bytes().data(), kBytes, MEM_COMMIT, PAGE_READWRITE) == nullptr) throw std::bad_alloc();
}

GuardedMemory::~GuardedMemory() { VirtualFree(first_guard_, 0, MEM_RELEASE); }

// Windows makes each thread's stack itself. So this paints it through a large local array, which the call then reuses.
[[gnu::noinline]] static void paint_stack(std::span<const std::byte>& painted) {
  volatile std::byte stack[512 << 10];
  for (volatile std::byte& byte : stack) byte = kPaint;
  painted = {const_cast<const std::byte*>(stack), sizeof(stack)};
}

int64_t stack_bytes_of(void (*function)(void*), void* argument) {
  int64_t written = 0;
  std::thread([&] {
    std::span<const std::byte> stack;
    paint_stack(stack);
    function(argument);
    written = written_below(&stack, stack);
  }).join();
  return written;
}

// Wine's GetProcessHandleCount gives 0, so this asks about each number that a handle may have.
int64_t open_files() {
  int64_t count = 0;
  DWORD flags = 0;
  for (uintptr_t number = 4; number < 512; number += 4)  // NOLINTNEXTLINE(performance-no-int-to-ptr)
    count += GetHandleInformation(reinterpret_cast<HANDLE>(number), &flags) != 0 ? 1 : 0;
  return count;
}
#else
GuardedMemory::GuardedMemory()
    : first_guard_(static_cast<std::byte*>(mmap(nullptr, 3 * kBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
  if (mprotect(bytes().data(), kBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
}

GuardedMemory::~GuardedMemory() { munmap(first_guard_, 3 * kBytes); }

int64_t stack_bytes_of(void (*function)(void*), void* argument) {
  struct Call {
    void (*function)(void*);
    void* argument;
    const void* top;
  } call{function, argument, nullptr};
  const auto start = [](void* given) -> void* {
    Call& own = *static_cast<Call*>(given);
    own.top = __builtin_frame_address(0);
    own.function(own.argument);
    return nullptr;
  };
  struct alignas(GuardedMemory::kBytes) Pages {  // macOS wants a stack to start at a page
    std::byte bytes[1 << 20];
  };
  std::vector<Pages> pages(1);
  const std::span<std::byte> stack = pages[0].bytes;
  std::ranges::fill(stack, kPaint);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstack(&attributes, stack.data(), stack.size());
  pthread_t thread{};
  const bool started = pthread_create(&thread, &attributes, start, &call) == 0;
  pthread_attr_destroy(&attributes);
  if (!started) throw std::bad_alloc();
  pthread_join(thread, nullptr);
  return written_below(call.top, stack);
}

int64_t open_files() { return std::distance(std::filesystem::directory_iterator("/dev/fd"), {}); }
#endif
