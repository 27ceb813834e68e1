#include "backends/cpu/layouts.hpp"

#include <array>
#include <cstring>
#include <functional>

#include "formats/registry.hpp"
#include "runtime/isa.hpp"

namespace nyb {

#define NYB_DECLARE(target, runs)                  \
  namespace target {                               \
  const cpu::Kernels* find_kernels(nyb_format id); \
  }
NYB_TARGETS(NYB_DECLARE)

namespace cpu {
namespace {

constexpr int64_t kLeastBytesPerShare = 128 << 10;

// Each matrix of a stack starts a new panel.
struct Panels {
  explicit Panels(const TensorDesc& desc)
      : n(desc.n()), per_matrix(divide_up(n, kPanelRows)), count(desc.shape.rows() / n * per_matrix) {}

  int64_t holding(int64_t row) const { return row / n * per_matrix + row % n / kPanelRows; }
  int64_t first_row(int64_t panel) const { return panel / per_matrix * n + panel % per_matrix * kPanelRows; }

  int64_t n;
  int64_t per_matrix;
  int64_t count;
};

// Calls work(part) on the threads for parts of `units`, a few MiB at a time, and lets go of the source behind them:
// a mapped file and its copy are never both resident. Unit i starts at byte offset_of(i) of the source.
template <class OffsetOf, class Work>
void consume(const Tensor& source, int64_t units, OffsetOf offset_of, const Threads& threads, Work work) {
  const int64_t unit_bytes = divide_up(source.desc().bytes, units);
  const int64_t least = divide_up(kLeastBytesPerShare, unit_bytes);
  const int64_t step = std::max(divide_up(8 << 20, unit_bytes), least * threads.count());
  for (int64_t first = 0; first < units; first += step) {
    const Range slab = Range{0, units}.from(first, step);
    threads.split(slab, 1, least, work);
    source.evict(offset_of(slab.begin), offset_of(slab.end) - offset_of(slab.begin));
  }
}

void pack(const Tensor& source, std::byte* out, const Threads& threads) {
  const TensorDesc& desc = source.desc();
  const Kernels& kernels = kernels_for(*desc.format);
  const int64_t row_blocks = desc.k() / desc.format->block_size;
  const Panels panels(desc);
  const auto offset_of = [&](int64_t panel) { return panels.first_row(panel) * desc.row_bytes(); };
  consume(source, panels.count, offset_of, threads, [&](Range part) {
    for (int64_t panel = part.begin; panel < part.end; ++panel) {
      const auto rows = static_cast<int>(panels.first_row(panel + 1) - panels.first_row(panel));
      kernels.pack(source.data() + offset_of(panel), rows, row_blocks,
                   out + panel * row_blocks * kernels.panel_block_bytes);
    }
  });
}

}  // namespace

const Kernels& kernels_for(const Format& format) {
#define NYB_ENTRY(target, runs) &target::find_kernels,
  static constexpr std::array kByTarget{NYB_TARGETS(NYB_ENTRY)};
  const Kernels* kernels = kByTarget[active_target()](format.id);
  if (kernels == nullptr) refuse_format(format);
  return *kernels;
}

int64_t panel_bytes(const Format& format, int64_t k) {
  return checked_product(k / format.block_size, kernels_for(format).panel_block_bytes);
}

int64_t packed_bytes(const Format& format, const Shape& shape) {
  const int64_t one_panel = panel_bytes(format, shape.columns());
  if (shape.elements() == 0) return 0;
  return checked_product(Panels({&format, NYB_LAYOUT_PACKED, shape, 0}).count, one_panel);
}

void copy_blocks(const Tensor& tensor, Range blocks, std::byte* out) {
  const TensorDesc& desc = tensor.desc();
  const int64_t block_bytes = desc.format->block_bytes;
  if (desc.layout == NYB_LAYOUT_ROWS) {
    std::memcpy(out, tensor.data() + blocks.begin * block_bytes, blocks.size() * block_bytes);
    return;
  }
  const Kernels& kernels = kernels_for(*desc.format);
  const int64_t row_blocks = desc.k() / desc.format->block_size;
  const Panels panels(desc);
  for (int64_t block = blocks.begin; block < blocks.end;) {
    const int64_t row = block / row_blocks;
    const int64_t column = block % row_blocks;
    const int64_t count = std::min(blocks.end - block, row_blocks - column);
    kernels.unpack(tensor.data() + (panels.holding(row) * row_blocks + column) * kernels.panel_block_bytes,
                   static_cast<int>(row % panels.n % kPanelRows), count, out + (block - blocks.begin) * block_bytes);
    block += count;
  }
}

void copy(const Tensor& source, const Tensor& target, const Threads& threads) {
  const TensorDesc& desc = source.desc();
  std::byte* out = target.writable_data();
  if (desc.bytes == 0) return;
  if (desc.layout == target.desc().layout) {
    consume(source, desc.bytes, std::identity(), threads,
            [&](Range part) { std::memcpy(out + part.begin, source.data() + part.begin, part.size()); });
  } else if (desc.layout == NYB_LAYOUT_ROWS) {
    pack(source, out, threads);
  } else {
    const int64_t block_bytes = desc.format->block_bytes;
    threads.split({0, desc.shape.elements() / desc.format->block_size}, 1, kLeastBytesPerShare / block_bytes,
                  [&](Range part) { copy_blocks(source, part, out + part.begin * block_bytes); });
  }
}

}  // namespace cpu
}  // namespace nyb
