#include "runtime/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "core/error.hpp"
#include "runtime/descriptor.hpp"

namespace nyb {

MappedFile::MappedFile(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));  // a pipe must not block the open
  struct stat status {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) fail_system(errno, "cannot open", path);
  if (S_ISDIR(status.st_mode)) fail_system(EISDIR, "cannot open", path);
  if (!S_ISREG(status.st_mode)) {
    throw Error(NYB_ERROR_IO, join("cannot map ", quote(path), ": it is not a regular file"), EINVAL);
  }
  if (status.st_size == 0) return;
  void* mapping = mmap(nullptr, status.st_size, PROT_READ, MAP_SHARED, file.get(), 0);
  if (mapping == MAP_FAILED) fail_system(errno, "cannot map", path);
  bytes_ = {static_cast<std::byte*>(mapping), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

void MappedFile::evict(std::span<const std::byte> bytes) const {
  // A read also maps its neighbours, up to a huge page of them, so the range is widened to match.
  constexpr size_t kUnit = 2 << 20;
  if (bytes.empty()) return;
  const size_t first = bytes.data() - bytes_.data();
  const size_t begin = first / kUnit * kUnit;
  const size_t end = std::min((first + bytes.size() + kUnit - 1) / kUnit * kUnit, bytes_.size());
  madvise(bytes_.data() + begin, end - begin, MADV_DONTNEED);
}

}  // namespace nyb
