#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "core/tensor.hpp"
#include "runtime/system.hpp"

namespace nyb {

// A whole regular file, mapped read-only.
class MappedFile final : public Storage {
 public:
  explicit MappedFile(const std::string& path) : mapping_(os::map_file(path)) {}
  ~MappedFile() override { os::unmap_file(mapping_); }

  std::span<std::byte> bytes() const { return mapping_.bytes; }
  // The pages leave this process's resident set, and come back from the page cache or the file when read.
  void evict(std::span<const std::byte> bytes) const override;

 private:
  os::Mapping mapping_;
};

}  // namespace nyb
