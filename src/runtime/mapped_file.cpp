#include "runtime/mapped_file.hpp"

#include <algorithm>

namespace nyb {

void MappedFile::evict(std::span<const std::byte> bytes) const {
  // A read also maps its neighbours, up to a huge page of them, so the range is widened to match.
  constexpr size_t kUnit = 2 << 20;
  if (bytes.empty()) return;
  const size_t first = bytes.data() - mapping_.bytes.data();
  const size_t begin = first / kUnit * kUnit;
  const size_t end = std::min((first + bytes.size() + kUnit - 1) / kUnit * kUnit, mapping_.bytes.size());
  os::evict_pages(mapping_.bytes.subspan(begin, end - begin));
}

}  // namespace nyb
