#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "core/tensor.hpp"

namespace nyb {

// A whole regular file, mapped read-only.
class MappedFile final : public Storage {
 public:
  explicit MappedFile(const std::string& path);
  ~MappedFile() override;

  std::span<std::byte> bytes() const { return bytes_; }
  // The pages leave this process's resident set, and come back from the page cache or the file when read.
  void evict(std::span<const std::byte> bytes) const override;

 private:
  std::span<std::byte> bytes_;
};

}  // namespace nyb
