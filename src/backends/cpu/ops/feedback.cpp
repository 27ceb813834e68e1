// Runs error feedback over a matrix. Each thread has rows of its own, and takes them through all the chunks in turn.
#include "backends/cpu/ops/interleave.hpp"
#include "backends/cpu/ops/search.hpp"

namespace nyb::cpu {
namespace {

// A thread takes this many panels at a time, so that an entry of F that has come from memory serves 128 rows.
constexpr int64_t kMostPanels = 8;
// The rows of F are often a multiple of 4 KiB apart, and would then evict one another from the caches. So a chunk's
// triangle is copied, with this stride.
constexpr int64_t kTriangleStride = kFeedbackColumns + 16;
// It takes this many entries of F to pay for a thread that carries a single panel's errors.
constexpr int64_t kLeastEntriesPerShare = 128 << 10;

class Feedback {
 public:
  Feedback(const Array& values, const float* factor, std::span<const int64_t> order, const Tensor& target, int shares)
      : values_(values),
        factor_(factor),
        order_(order),
        places_(order.size()),
        k_(target.desc().k()),
        blocks_(target.writable_data()),
        row_bytes_(target.desc().format->bytes(k_)),
        quantizer_(*active<Quantizers>().find(target.desc().format->id)),
        panel_floats_((k_ + kFeedbackColumns) * kSearchRows),
        panels_(shares, std::min(divide_up(target.desc().n(), shares * kSearchRows), kMostPanels) * panel_floats_ * 4),
        triangles_(shares, kFeedbackColumns * kTriangleStride * 4),
        scratch_(shares, quantizer_.scratch_bytes) {
    for (int64_t place = 0; place < k_; ++place) places_[order[place]] = place;
  }

  // The `team` shares the work of carrying the errors.
  void run(Range own_rows, int share, const Threads& team, const Stop& stop) const {
    auto* panels = reinterpret_cast<float*>(panels_.of(share));
    auto* triangle = reinterpret_cast<float*>(triangles_.of(share));
    own_rows.for_each_piece(kMostPanels * kSearchRows, [&](Range rows) {
      const auto for_each_panel = [&](auto visit) {
        rows.for_each_piece(kSearchRows, [&](Range panel) {
          if (!stop.requested()) visit(panel, panels + (panel.begin - rows.begin) / kSearchRows * panel_floats_);
        });
      };
      for_each_panel([&](Range panel, float* columns) {
        interleave(
            values_, panel, {0, k_}, [&](int64_t column) { return places_[column]; }, columns);
      });
      Range{0, k_}.for_each_piece(kFeedbackColumns, [&](Range chunk) {
        if (stop.requested()) return;
        carry_into(chunk, panels, divide_up(rows.size(), kSearchRows), team);
        for (int64_t j = 0; j < chunk.size(); ++j)
          std::copy_n(factor_ + (chunk.begin + j) * k_ + chunk.begin, j + 1, triangle + j * kTriangleStride);
        for_each_panel([&](Range panel, float* columns) {
          quantizer_.encode_with_feedback({static_cast<int>(chunk.size()), static_cast<int>(panel.size()), kSearchRows,
                                           triangle, kTriangleStride, &order_[chunk.begin],
                                           columns + chunk.begin * kSearchRows, columns + k_ * kSearchRows,
                                           blocks_ + panel.begin * row_bytes_, row_bytes_, scratch_.of(share)});
        });
      });
    });
  }

 private:
  void carry_into(Range chunk, float* panels, int64_t count, const Threads& team) const {
    const int64_t least = std::max<int64_t>(kLeastEntriesPerShare / (chunk.begin + 1), 8);
    team.split({0, chunk.size()}, 8, least, [&](Range part) {
      active<Quantizers>().carry_errors({factor_ + (chunk.begin + part.begin) * k_, k_, part.size(), chunk.begin, count,
                                         panel_floats_, panels, panels + (k_ + part.begin) * kSearchRows});
    });
  }

  const Array& values_;
  const float* factor_;
  std::span<const int64_t> order_;
  std::vector<int64_t> places_;  // of each column in the order
  int64_t k_;
  std::byte* blocks_;
  int64_t row_bytes_;
  const Quantizer& quantizer_;
  int64_t panel_floats_;  // a panel has all its columns, and then what is carried into one chunk
  ShareScratch panels_;
  ShareScratch triangles_;
  ShareScratch scratch_;
};

}  // namespace

void quantize_with_feedback(const Array& values, const float* factor, std::span<const int64_t> order,
                            const Tensor& target, const Stop& stop, const Threads& threads) {
  const Range rows{0, target.desc().n()};
  const int shares = useful_shares(threads.count(), divide_up(rows.size(), kSearchRows), 1);
  const Feedback feedback(values, factor, order, target, shares);
  if (shares == 1) {
    const DefaultFloatMode mode;
    feedback.run(rows, 0, threads, stop);
  } else {
    const Threads alone(1, nullptr, nullptr);
    threads.run(shares, [&](int share) { feedback.run(rows.part(share, shares, kSearchRows), share, alone, stop); });
  }
  stop.raise_if_stopped();
}

}  // namespace nyb::cpu
