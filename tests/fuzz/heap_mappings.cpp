// The library's mappings, served from the heap: there AddressSanitizer sees a read of one byte past a file's end.
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names
extern "C" {

void* __wrap_mmap(void* /*address*/, size_t bytes, int /*protection*/, int /*flags*/, int file, off_t offset) {
  void* memory = std::calloc(bytes, 1);
  if (file >= 0 && pread(file, memory, bytes, offset) != static_cast<ssize_t>(bytes)) std::abort();
  return memory;
}

int __wrap_munmap(void* address, size_t /*bytes*/) {
  std::free(address);
  return 0;
}

int __wrap_madvise(void* /*address*/, size_t /*bytes*/, int /*advice*/) { return 0; }
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
