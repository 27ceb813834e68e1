#include "allocations.hpp"

#ifdef __linux__
#include <pthread.h>
#include <sys/mman.h>
#endif

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <new>

namespace {

std::atomic<int64_t> count = 0;
std::atomic<int64_t> live = 0;
std::atomic<int64_t> requests_left = INT64_MAX;
std::atomic<bool> shortage_lasts = false;

bool refused() {
  const int64_t left = requests_left--;
  return left == 0 || (left < 0 && shortage_lasts);
}

#ifdef _WIN32
void* allocate(size_t bytes, size_t alignment) { return _aligned_malloc(bytes, alignment); }
void release(void* memory) { _aligned_free(memory); }
#else
void* allocate(size_t bytes, size_t alignment) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, bytes) == 0 ? memory : nullptr;
}
void release(void* memory) { std::free(memory); }
#endif

void* take(size_t bytes, std::align_val_t alignment = std::align_val_t{16}) {
  ++count;
  void* memory = refused() ? nullptr : allocate(std::max<size_t>(bytes, 1), static_cast<size_t>(alignment));
  if (memory != nullptr) ++live;
  return memory;
}

void* or_throw(void* memory) { return memory != nullptr ? memory : throw std::bad_alloc(); }

void give_back(void* memory) {
  if (memory != nullptr) --live;
  release(memory);
}

}  // namespace

int64_t allocations_so_far() { return count; }
int64_t live_allocations() { return live; }

Shortage::Shortage(int64_t first, bool lasting) {
  shortage_lasts = lasting;
  requests_left = first;
}

Shortage::~Shortage() { requests_left = INT64_MAX; }

bool Shortage::has_struck() { return requests_left < 0; }

// Every form that is used is replaced, since a sanitizer's own do not call one another.
void* operator new(size_t bytes) { return or_throw(take(bytes)); }
void* operator new[](size_t bytes) { return or_throw(take(bytes)); }
void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept { return take(bytes); }
void* operator new(size_t bytes, std::align_val_t alignment) { return or_throw(take(bytes, alignment)); }
void* operator new(size_t bytes, std::align_val_t alignment, const std::nothrow_t& /*tag*/) noexcept {
  return take(bytes, alignment);
}
void operator delete(void* memory) noexcept { give_back(memory); }
void operator delete[](void* memory) noexcept { give_back(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { give_back(memory); }
void operator delete[](void* memory, size_t /*bytes*/) noexcept { give_back(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { give_back(memory); }
void operator delete(void* memory, size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept { give_back(memory); }

#ifdef __linux__
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names for --wrap
extern "C" {

decltype(mmap) __real_mmap;
decltype(munmap) __real_munmap;
decltype(pthread_create) __real_pthread_create;

void* __wrap_mmap(void* address, size_t bytes, int protection, int flags, int file, off_t offset) {
  errno = ENOMEM;
  void* mapping = refused() ? MAP_FAILED : __real_mmap(address, bytes, protection, flags, file, offset);
  if (mapping != MAP_FAILED) ++live;
  return mapping;
}

int __wrap_munmap(void* address, size_t bytes) {
  --live;
  return __real_munmap(address, bytes);
}

int __wrap_pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*start)(void*), void* argument) {
  return refused() ? EAGAIN : __real_pthread_create(thread, attributes, start, argument);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
#endif
