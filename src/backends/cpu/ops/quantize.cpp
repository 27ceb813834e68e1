// Runs the quantizers of src/quantize over a tensor: the fast one, and the search that improves on it.
#include "backends/cpu/ops/family.hpp"
#include "backends/cpu/ops/interleave.hpp"
#include "formats/array_io.hpp"

namespace nyb::cpu {

std::optional<Range> quantize(const Array& values, const Tensor& target, const Search* search, const Stop& stop,
                              const Threads& threads) {
  FirstFailure failure(stop);
  family_of(target).quantize({values, target, search, threads, failure});
  stop.raise_if_stopped();
  return failure.get();
}

KeyRange range_of(const Array& values, const Threads& threads) {
  const AffineCodec& codec = functions_of(format_of(NYB_QINT8)).codec;
  KeyRange all;
  std::mutex mutex;
  threads.split({0, values.shape().elements()}, kCodecRun, kLeastElementsPerShare, [&](Range part) {
    RunOfFloats buffer;
    KeyRange keys;
    part.for_each_piece(kCodecRun,
                        [&](Range run) { codec.extend(keys, read_floats(values, run, buffer.data()), run.size()); });
    const std::scoped_lock lock(mutex);
    all = {std::min(all.low, keys.low), std::max(all.high, keys.high)};
  });
  return all;
}

void Search::improve(const Array& values, const Submatrix& submatrix, Range groups, QParams* qparams,
                     float* scratch) const {
  static_assert(kSearchRows == kPanelRows);
  const Coding coding = desc_.coding();
  const Range rows = submatrix.rows + submatrix.rows_before;
  for (int64_t group = 0; group < groups.size(); ++group) {
    const Range columns = Range{0, desc_.k()}.from((groups.begin + group) * coding.group_size, coding.group_size);
    interleave(
        values, rows, columns, [&](int64_t column) { return column - columns.begin; }, scratch);
    std::array<QParams, kSearchRows> found{};
    for (int64_t row = 0; row < rows.size(); ++row) found[row] = qparams[row * groups.size() + group];
    active<Quantizers>().improve_affine(
        coding, {columns.size(), scratch, &importance_[index_of(rows.begin * desc_.k() + columns.begin)], always_,
                 scratch + kSearchRows * columns.size(), found.data()});
    for (int64_t row = 0; row < rows.size(); ++row) qparams[row * groups.size() + group] = found[row];
  }
}

}  // namespace nyb::cpu
