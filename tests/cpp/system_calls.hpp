// What the tests ask of the operating system. Each has a version for Windows, and one for the others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// Memory between two regions that end the program if they are touched.
class GuardedMemory {
 public:
  static constexpr size_t kBytes = 64 << 10;  // whole pages on any system

  GuardedMemory();
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory();

  std::span<std::byte> bytes() const { return {first_guard_ + kBytes, kBytes}; }

 private:
  std::byte* first_guard_;
};

// Calls function(argument) on a new thread, and gives how many bytes of that thread's stack it wrote to.
int64_t stack_bytes_of(void (*function)(void*), void* argument);

// How many files this process has open. On Windows all other handles count too.
int64_t open_files();
