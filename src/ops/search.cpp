// Checks the options that make quantize search for better scales and codes.
#include <cmath>
#include <limits>

#include "backends/cpu/device.hpp"
#include "formats/affine/bounds.hpp"
#include "formats/array_io.hpp"
#include "formats/codec.hpp"
#include "formats/registry.hpp"
#include "ops/operations.hpp"
#include "ops/transfer.hpp"

namespace nyb {
namespace {

constexpr float kLeastNormal = std::numeric_limits<float>::min();

// Whether the lower triangle is finite, with a positive diagonal. The threads take its rows in turn.
bool is_sound(const float* factor, int64_t k, const Threads& threads) {
  const AffineCodec& codec = cpu::functions_of(format_of(NYB_QINT8)).codec;
  const int shares = useful_shares(threads.count(), 2 * k * k, 8 * kLeastBytesPerShare);
  std::atomic<bool> sound = true;
  threads.run(shares, [&](int share) {
    for (int64_t row = share; row < k; row += shares) {
      KeyRange keys;
      codec.extend(keys, factor + row * k, row + 1);
      const auto [low, high] = Bounds::of(keys);
      if (!std::isfinite(low) || !std::isfinite(high) || factor[row * k + row] < kLeastNormal) sound = false;
    }
  });
  return sound;
}

}  // namespace

bool needs_search(const QuantizeOptions& options, const TensorDesc& target) {
  const Format& format = *target.format;
  if (options.method != NYB_METHOD_FAST && options.method != NYB_METHOD_BEST)
    fail("unknown method ", options.method, "; the methods are fast (0) and best (1)");
  const bool best = options.method == NYB_METHOD_BEST;
  if (options.feedback || options.order) {
    if (!options.feedback || !options.order || options.importance || !best)
      fail("feedback and an order go together, with the method best and no importance");
    if (!format.is_gguf_quant() || target.layout != NYB_LAYOUT_ROWS || target.matrices() > 1)
      fail("feedback needs one matrix of a block format in the rows layout, not ", target);
  }
  if (format.family == NYB_FAMILY_BLOCKS || format.family == NYB_FAMILY_GROUPS) return best || options.importance;
  if (format.id == NYB_F8_E4M3) return options.feedback || options.importance;
  // A plain float accepts the method best with no search, since rounding to the nearest is the best already.
  if (options.importance || (best && format.family == NYB_FAMILY_PER_TENSOR)) {
    fail(format.name, " has no scales within a row to search for; ",
         options.importance ? "importance" : "the method best", " serves the block formats, int4 and int8");
  }
  return false;
}

std::vector<float> checked_importance(const std::optional<Array>& importance, const TensorDesc& target,
                                      const Threads& threads) {
  const int64_t k = target.k();
  std::vector<float> entries(importance || target.bytes == 0 ? 0 : k, 1);
  if (!importance) return entries;
  importance->require_floats();
  const Shape& shape = importance->shape();
  int64_t matrices = 1;
  for (int axis = 0; axis + 2 < target.shape.rank(); ++axis) matrices *= target.shape[axis];
  if (shape.rank() == 0 || shape.columns() != k || (shape.rank() > 1 && shape.rows() != matrices)) {
    fail("the importance has shape ", shape, "; for weights of shape ", target.shape, " it must be [", k, "]",
         matrices == 1 ? "" : join(" or [", matrices, ", ", k, "]"));
  }
  const ArrayOnCpu given(*importance, threads);
  RunOfFloats buffer;
  Range{0, shape.elements()}.for_each_piece(kCodecRun, [&](Range run) {
    for (const float entry : std::span(read_floats(given.get(), run, buffer.data()), run.size())) {
      if (!std::isfinite(entry) || entry < 0) {
        fail("the importance at index ", shape.index_of(std::ssize(entries)), " is ", entry,
             "; it must be finite and not negative");
      }
      entries.push_back(std::abs(entry));  // turns -0 into 0
    }
  });
  return entries;
}

const float* factor_in_place(const Array& feedback, const TensorDesc& target) {
  const int64_t k = target.k();
  feedback.require_type(NYB_F32);
  feedback.require_shape(Shape(std::array{k, k}));
  const float* factor = floats_in_place(feedback, {0, k * k});
  if (factor == nullptr && k > 0) fail("the feedback must be contiguous and aligned");
  return factor;
}

const float* checked_factor(const Array& feedback, const TensorDesc& target, const Threads& threads) {
  const int64_t k = target.k();
  const float* factor = factor_in_place(feedback, target);
  if (is_sound(factor, k, threads)) return factor;
  for (int64_t row = 0; row < k; ++row) {
    for (int64_t column = 0; column <= row; ++column) {
      const float entry = factor[row * k + column];
      if (std::isfinite(entry) && (column < row || entry >= kLeastNormal)) continue;
      fail("the feedback at index ", feedback.shape().index_of(row * k + column), " is ", entry,
           "; it must be finite, and positive on the diagonal");
    }
  }
  return factor;
}

std::vector<int64_t> checked_order(const Array& anywhere, const TensorDesc& target, const Threads& threads) {
  const int64_t k = target.k();
  anywhere.require_integers();
  anywhere.require_shape(Shape(std::array{k}));
  const ArrayOnCpu order(anywhere, threads);
  std::vector<int64_t> columns(k);
  std::vector<bool> seen(k);
  const int octet = codec_of(*target.format).has_codebook ? 8 : 1;  // its signs and entries are chosen together
  for (int64_t place = 0; place < k; ++place) {
    const int64_t column = columns[place] = order.get().integer_at(place);
    if (column < 0 || column >= k || seen[column])
      fail("the order has ", column, " at index ", place, "; it must hold each column below ", k, " once");
    seen[column] = true;
    for (const int size : {target.format->block_size, group_size_of(*target.format), octet}) {
      if (column / size == columns[place - place % size] / size) continue;
      fail("the order has ", column, " at index ", place, "; for ", target.format->name, " it must keep each ", size,
           " columns together");
    }
  }
  return columns;
}

}  // namespace nyb
