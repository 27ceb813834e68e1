#include "backends/cpu/matmul.hpp"

#include <algorithm>
#include <functional>

#include "backends/cpu/layouts.hpp"
#include "formats/array_io.hpp"

namespace nyb::cpu {
namespace {

// Prepared activations are kept for this many bytes' worth of rows at a time, which bounds the workspace.
constexpr int64_t kSlabBytes = 16 << 20;
// The rows (planes counted) that pass over one unpacking of a strip.
constexpr int64_t kPassRows = 256;
// Up to this many chunks of activations, each share prepares its own copy: that is quicker than a second phase.
constexpr int64_t kMostPrivateChunks = 64;
// Reading a weight takes about as long as multiplying it by this many rows.
constexpr int64_t kReadCostRows = 4;
// In multiply-adds, with reading counted as above: about two microseconds, which pays for handing out a share.
constexpr int64_t kLeastWorkPerShare = 512 << 10;
// Threads differ in speed, by their cores, their neighbours and their pages. So where each share has at least this
// many weights, and enough strips, the last quarter of the outputs goes to whichever threads are free first.
constexpr int64_t kLeastWeightsToDeal = 2 << 20;
constexpr int kDealtPiecesPerShare = 8;

struct Region {
  Range rows;
  Range outputs;
};

// Cuts rows x n into a grid of `shares` regions, the one whose largest region costs the least.
Region region_of(Range rows, int64_t n, int share, int shares) {
  int best_bands = 1;
  int64_t best_cost = INT64_MAX;
  for (int bands = 1; bands <= std::min<int64_t>(shares, rows.size()); ++bands) {
    if (shares % bands != 0) continue;
    const int64_t panels = divide_up(divide_up(n, kPanelRows), shares / bands);
    const int64_t cost = panels * (divide_up(rows.size(), bands) + kReadCostRows);
    if (cost < best_cost) best_bands = bands;
    best_cost = std::min(cost, best_cost);
  }
  return {rows.part(share % best_bands, best_bands),
          Range{0, n}.part(share / best_bands, shares / best_bands, kPanelRows)};
}

// For each slab of rows, one phase prepares the activations and the next multiplies. A small product has one phase.
//
// The workspace holds the shared activations, then for each share its sums and any activations of its own.
// Activations lie as [chunk][row][plane], so that a pass over a chunk reads them in order.
class MatmulSchedule final : public Schedule {
 public:
  MatmulSchedule(const TensorDesc& weights, int64_t m, nyb_activations activations, int threads)
      : product_(activations == NYB_ACTIVATIONS_FLOAT ? kernels_for(*weights.format).floats
                                                      : kernels_for(*weights.format).integers),
        m_(weights.n() == 0 ? 0 : m),
        n_(weights.n()),
        k_(weights.k()),
        planes_(activations == NYB_ACTIVATIONS_INT16 ? 2 : 1),
        stride_bytes_(weights.layout == NYB_LAYOUT_PACKED ? panel_bytes(*weights.format, k_) : weights.row_bytes()) {
    const int64_t row_bytes = checked_product(divide_up(k_, kChunkDepth) * planes_, product_.chunk_bytes);
    const int64_t slabs = divide_up(m_, std::max<int64_t>(kSlabBytes / std::max<int64_t>(row_bytes, 1), 16));
    slab_rows_ = m_ == 0 ? 1 : divide_up(m_, slabs);
    const int64_t weights_per_share = divide_up(kLeastWorkPerShare, slab_rows_ * planes_ + kReadCostRows);
    shares_ = useful_shares(threads, n_ * k_, weights_per_share);
    private_activations_ = shares_ == 1 || m_ * divide_up(k_, kChunkDepth) <= kMostPrivateChunks;
    phases_ = slabs * (private_activations_ ? 1 : 2);

    const int64_t activation_bytes = round_up(checked_product(slab_rows_, row_bytes), kCacheLineBytes);
    sums_bytes_ = std::min(slab_rows_ * planes_, kPassRows) * kStripOutputs * int64_t{sizeof(float)};
    shared_bytes_ = private_activations_ ? 0 : activation_bytes;
    bytes_per_share_ = sums_bytes_ + activation_bytes - shared_bytes_;
  }

  int most_shares() const override { return shares_; }
  int64_t phases() const override { return phases_; }
  int64_t workspace_bytes() const override { return phases_ == 0 ? 0 : shared_bytes_ + shares_ * bytes_per_share_; }

  void run(const Operands& operands, std::byte* workspace, const Share& share) const override {
    std::byte* own = workspace + shared_bytes_ + share.index * bytes_per_share_;
    const Range slab =
        Range{0, m_}.from((private_activations_ ? share.phase : share.phase / 2) * slab_rows_, slab_rows_);
    const Prepared prepared{private_activations_ ? own + sums_bytes_ : workspace, slab};
    if (!private_activations_ && share.phase % 2 == 0) {
      return prepare(operands.input, slab.part(share.index, share.count), prepared);
    }

    const Range spare{n_ - spare_outputs(share), n_};
    const Region region = region_of(slab, spare.begin, share.index, share.count);
    if (region.outputs.size() == 0) return;
    if (private_activations_) prepare(operands.input, spare.size() > 0 ? slab : region.rows, prepared);
    auto* sums = reinterpret_cast<float*>(own);
    compute(operands, prepared, region, sums);
    if (spare.size() == 0) return;
    const int64_t pieces =
        std::min(divide_up(spare.size(), kStripOutputs), int64_t{kDealtPiecesPerShare} * share.count);
    for (int64_t piece = (*share.dealt)++; piece < pieces; piece = (*share.dealt)++) {
      compute(operands, prepared, {slab, spare.part(piece, pieces, kStripOutputs)}, sums);
    }
  }

 private:
  struct Prepared {
    std::byte* data;
    Range rows;
  };

  int64_t spare_outputs(const Share& share) const {
    const int64_t each = n_ / share.count;
    const bool deal =
        share.dealt != nullptr && share.count > 1 && each >= 8 * kStripOutputs && each * k_ >= kLeastWeightsToDeal;
    return deal ? n_ - round_up(n_ - n_ / 4, int64_t{kStripOutputs} * share.count) : 0;
  }

  void compute(const Operands& operands, const Prepared& prepared, const Region& region, float* sums) const {
    const int64_t passes = divide_up(region.rows.size() * planes_, kPassRows);
    for (int64_t pass = 0; pass < passes; ++pass) {
      for (int64_t first = region.outputs.begin; first < region.outputs.end; first += kStripOutputs) {
        const Region strip{region.rows.part(pass, passes), region.outputs.from(first, kStripOutputs)};
        multiply(operands.weights, prepared, strip, sums);
        finish(operands, strip, sums);
      }
    }
  }

  int64_t chunk_offset(const Prepared& prepared, int64_t chunk, int64_t row) const {
    return (chunk * prepared.rows.size() + row - prepared.rows.begin) * planes_ * product_.chunk_bytes;
  }

  void prepare(const Array& x, Range rows, const Prepared& prepared) const {
    float buffer[kChunkDepth];
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Range whole{row * k_, (row + 1) * k_};
      for (int64_t chunk = 0; chunk * kChunkDepth < k_; ++chunk) {
        const Range run = whole.from(whole.begin + chunk * kChunkDepth, kChunkDepth);
        product_.prepare(read_floats(x, run, buffer), static_cast<int>(run.size()), planes_,
                         prepared.data + chunk_offset(prepared, chunk, row));
      }
    }
  }

  void multiply(const Tensor& weights, const Prepared& prepared, const Region& strip, float* sums) const {
    const auto rows = static_cast<int>(strip.rows.size() * planes_);
    std::fill_n(sums, rows * kStripOutputs, 0.0F);
    if (k_ == 0) return;
    const bool packed = weights.desc().layout == NYB_LAYOUT_PACKED;
    product_.multiply({
        .weights = weights.data() + strip.outputs.begin / (packed ? kPanelRows : 1) * stride_bytes_,
        .packed = packed,
        .stride_bytes = stride_bytes_,
        .outputs = static_cast<int>(strip.outputs.size()),
        .k = k_,
        .activations = prepared.data + chunk_offset(prepared, 0, strip.rows.begin),
        .chunk_stride_bytes = chunk_offset(prepared, 1, prepared.rows.begin),
        .rows = rows,
        .sums = sums,
    });
  }

  // Adds the second plane, then the bias, and stores in the output's type.
  void finish(const Operands& operands, const Region& strip, float* sums) const {
    const int64_t count = strip.outputs.size();
    float buffer[kStripOutputs];
    const float* bias = operands.bias == nullptr ? nullptr : read_floats(*operands.bias, strip.outputs, buffer);
    for (int64_t row = strip.rows.begin; row < strip.rows.end; ++row, sums += int64_t{planes_} * kStripOutputs) {
      if (planes_ == 2) std::transform(sums, sums + count, sums + kStripOutputs, sums, std::plus());
      if (bias != nullptr) std::transform(sums, sums + count, bias, sums, std::plus());
      write_floats(operands.out, {row * n_ + strip.outputs.begin, row * n_ + strip.outputs.end}, sums);
    }
  }

  const Product& product_;
  int64_t m_;
  int64_t n_;
  int64_t k_;
  int planes_;
  int64_t stride_bytes_;
  int64_t slab_rows_;
  int shares_;
  bool private_activations_;
  int64_t phases_;
  int64_t sums_bytes_;
  int64_t shared_bytes_;
  int64_t bytes_per_share_;
};

}  // namespace

std::unique_ptr<Schedule> schedule_matmul(const TensorDesc& weights, int64_t m, nyb_activations activations,
                                          int threads) {
  return std::make_unique<MatmulSchedule>(weights, m, activations, threads);
}

}  // namespace nyb::cpu
