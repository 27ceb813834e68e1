#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "core/tensor.hpp"
#include "gguf/container.hpp"
#include "runtime/atomic_file.hpp"

namespace nyb::gguf {

// Collects the header, then streams the tensors behind it.
class Writer {
 public:
  explicit Writer(const std::string& path) : file_(path) {}

  // Once tensors are being written, this can only replace a value with a string of the same size, such as a checksum.
  void add(const Entry& entry);
  void declare(std::string_view name, const TensorDesc& desc);
  // Writes the next declared tensor or its next rows, which may be in any layout and on any device.
  void write(const Tensor& tensor);
  void commit();

 private:
  enum class Stage { kHeader, kTensors, kClosed };

  struct Declared {
    std::string name;
    TensorDesc desc;
  };

  // Where a key and its value lie in `encoded_entries_`.
  struct Place {
    size_t offset_bytes;
    size_t bytes;
  };

  void require_stage(Stage latest) const;
  void replace_value(const Entry& entry);
  // Writes the header if it is still due, and closes the writer. The caller reopens it once its own write has
  // succeeded, since a failure leaves the file in an unknown state.
  void begin_write();
  void write_header();
  void write_data(const Tensor& tensor);
  void pad(int64_t bytes);

  AtomicFile file_;
  Stage stage_ = Stage::kHeader;
  int64_t alignment_ = kDefaultAlignment;
  std::string encoded_entries_;
  uint64_t strings_ = 0;
  std::map<std::string, Place> keys_;
  std::set<std::string> names_;
  std::vector<Declared> declared_;
  size_t written_ = 0;
  int64_t written_elements_ = 0;  // of the tensor that is next
};

}  // namespace nyb::gguf
