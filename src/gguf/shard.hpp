#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/tensor.hpp"
#include "gguf/container.hpp"
#include "runtime/mapped_file.hpp"

namespace nyb::gguf {

struct TensorRecord {
  std::string_view name;
  TensorDesc desc;
  uint64_t offset_bytes;  // from the start of the file
};

// One file, mapped and parsed. Every string, value and tensor is known to lie within it.
struct Shard {
  explicit Shard(std::string file_path);

  const Entry* find(std::string_view key) const;

  std::string path;
  std::shared_ptr<const MappedFile> file;
  std::vector<Entry> entries;
  std::vector<TensorRecord> tensors;
};

}  // namespace nyb::gguf
