#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <string>

#include "runtime/descriptor.hpp"

namespace nyb {

// New contents for a file. They are written beside it and take its name only when they are complete and on the disk.
// Until then they have no name, so even a kill leaves nothing, except on file systems that cannot do that, such as NFS.
// A symbolic link is followed, and an existing file's permissions are kept. A new one gets `mode`, less the umask.
class AtomicFile {
 public:
  explicit AtomicFile(std::string path, unsigned mode = 0666);
  ~AtomicFile();

  const std::string& path() const { return path_; }

  void write(std::span<const std::byte> bytes);
  // Replaces bytes that were written before.
  void write_at(size_t offset_bytes, std::span<const std::byte> bytes);
  void commit();

 private:
  [[noreturn]] void fail_to_write(int code) const;

  std::string path_;  // as given
  std::filesystem::path target_;
  std::filesystem::path temporary_;
  bool has_temporary_name_ = false;
  size_t unflushed_bytes_ = 0;
  Descriptor file_;
};

}  // namespace nyb
