#include "runtime/memory.hpp"

#include <cstring>
#include <new>

#include "core/sizes.hpp"
#include "runtime/system.hpp"

namespace nyb {

constexpr std::align_val_t kAlignment{kCacheLineBytes};

WeightBuffer::WeightBuffer(int64_t bytes, Contents contents) {
  constexpr int64_t kHugePageBytes = 2 << 20;
  if (bytes < kHugePageBytes) {
    data_ = static_cast<std::byte*>(operator new(bytes, kAlignment, std::nothrow));
    if (data_ != nullptr && contents == Contents::kZeros) std::memset(data_, 0, bytes);
  } else {
    mapping_bytes_ = bytes + kHugePageBytes;  // the slack for alignment is never touched, so it costs no memory
    mapping_ = os::map_pages(mapping_bytes_);
    if (mapping_ != nullptr) {
      data_ = static_cast<std::byte*>(mapping_) + (-reinterpret_cast<uintptr_t>(mapping_) % kHugePageBytes);
      os::prefer_huge_pages(data_, bytes);
    }
  }
  if (data_ == nullptr) fail<NYB_ERROR_MEMORY>("cannot allocate ", bytes, " bytes for a tensor");
}

WeightBuffer::~WeightBuffer() {
  if (mapping_ != nullptr) {
    os::unmap_pages(mapping_, mapping_bytes_);
  } else {
    operator delete(data_, kAlignment);
  }
}

}  // namespace nyb
