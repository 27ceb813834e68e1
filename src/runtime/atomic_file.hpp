#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "runtime/system.hpp"

namespace nyb {

// New contents for a file. They are written beside it and take its name only when they are complete and on the disk.
// Even a kill leaves nothing before that, except on macOS and on file systems such as NFS.
// A symbolic link is followed, and an existing file's permissions are kept.
class AtomicFile {
 public:
  explicit AtomicFile(const std::string& path, os::Access access = os::Access::kUsual);

  const std::string& path() const { return draft_.path(); }

  void write(std::span<const std::byte> bytes);
  // Replaces bytes that were written before.
  void write_at(size_t offset_bytes, std::span<const std::byte> bytes) { draft_.write(offset_bytes, bytes); }
  void commit() { draft_.commit(); }

 private:
  os::Draft draft_;
  size_t written_bytes_ = 0;
  size_t flushed_bytes_ = 0;
};

}  // namespace nyb
