#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include "core/array.hpp"
#include "core/error.hpp"
#include "core/matrix.hpp"
#include "core/tensor_desc.hpp"

namespace nyb {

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
  // For a target, before anything is written.
  void require_writable() const {
    if (access_ == Access::kReadOnly) fail("the target (", desc_, ") is read-only; its copy is not");
  }
  std::byte* writable_data() const { return data_; }

  // Of those that the leading axes count.
  Matrix matrix(int64_t index) const { return desc_.matrix(data_, index); }
  Tensor view(const TensorDesc& desc, int64_t first_byte) const {
    return {desc, data_ + first_byte, access_, storage_};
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
