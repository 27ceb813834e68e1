#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "core/array.hpp"
#include "core/error.hpp"
#include "core/format.hpp"
#include "core/shape.hpp"

namespace nyb {

// What a tensor is, before it has memory: one or more matrices [n, k] of whole blocks. Made by ops/tensors.hpp.
struct TensorDesc {
  const Format* format;
  nyb_layout layout;
  Shape shape;
  int64_t bytes;

  int64_t k() const { return shape.columns(); }
  int64_t n() const { return shape.rank() < 2 ? 1 : shape[shape.rank() - 2]; }
  // One row in the rows layout.
  int64_t row_bytes() const { return format->bytes(k()); }

  bool operator==(const TensorDesc&) const = default;
};

inline std::ostream& operator<<(std::ostream& out, const TensorDesc& desc) {
  return out << (desc.layout == NYB_LAYOUT_PACKED ? "packed " : "") << desc.format->name << ' ' << desc.shape;
}

// Keeps a tensor's memory alive.
class Storage {
 public:
  Storage() = default;
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  virtual ~Storage() = default;

  // A hint that these bytes will not be read again soon. Their contents stay.
  virtual void evict(std::span<const std::byte> /*bytes*/) const {}
};

enum class Access { kReadOnly, kWritable };

// Copies share the memory.
class Tensor {
 public:
  // `storage` is null where the caller owns the memory.
  Tensor(const TensorDesc& desc, std::byte* data, Access access, std::shared_ptr<const Storage> storage = nullptr)
      : desc_(desc), data_(data), access_(access), storage_(std::move(storage)) {}

  const TensorDesc& desc() const { return desc_; }
  const std::byte* data() const { return data_; }
  std::byte* writable_data() const {
    if (access_ == Access::kReadOnly) fail("the target (", desc_, ") is read-only");
    return data_;
  }
  Array memory(const char* name) const { return {name, {data_, static_cast<size_t>(desc_.bytes)}}; }

  void evict(int64_t first_byte, int64_t bytes) const {
    if (storage_) storage_->evict({data_ + first_byte, static_cast<size_t>(bytes)});
  }

 private:
  TensorDesc desc_;
  std::byte* data_;
  Access access_;
  std::shared_ptr<const Storage> storage_;
};

}  // namespace nyb
