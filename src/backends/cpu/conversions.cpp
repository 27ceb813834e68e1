#include "backends/cpu/conversions.hpp"

#include <array>
#include <atomic>
#include <cmath>
#include <vector>

#include "backends/cpu/layouts.hpp"
#include "formats/array_io.hpp"
#include "formats/registry.hpp"

namespace nyb::cpu {
namespace {

constexpr int64_t kLeastElementsPerShare = 8 * kCodecRun;

using RunOfFloats = std::array<float, kCodecRun>;
using RunOfBlocks = std::array<std::byte, kCodecRun * sizeof(float)>;

template <class Work>
void for_each_run(Range elements, Work work) {
  for (int64_t first = elements.begin; first < elements.end; first += kCodecRun) work(elements.from(first, kCodecRun));
}

Range blocks_of(const Format& format, Range elements) {
  return {elements.begin / format.block_size, elements.end / format.block_size};
}

// A run of the tensor in the rows layout: in place, or unpacked into `staged`.
const std::byte* read_blocks(const Tensor& tensor, Range run, RunOfBlocks& staged) {
  const Format& format = *tensor.desc().format;
  if (tensor.desc().layout == NYB_LAYOUT_ROWS) return tensor.data() + format.bytes(run.begin);
  copy_blocks(tensor, blocks_of(format, run), staged.data());
  return staged.data();
}

void decode_into(const Codec& codec, const std::byte* blocks, const Array& out, Range run) {
  if (float* in_place = floats_in_place(out, run)) return codec.decode(blocks, run.size(), in_place);
  alignas(kCacheLineBytes) RunOfFloats buffer;
  codec.decode(blocks, run.size(), buffer.data());
  write_floats(out, run, buffer.data());
}

class GatherSchedule final : public Schedule {
 public:
  GatherSchedule(const TensorDesc& weights, int64_t ids, bool zero_missing, int threads)
      : codec_(codec_of(*weights.format)),
        elements_(checked_product(ids, weights.k())),
        zero_missing_(zero_missing),
        shares_(useful_shares(threads, elements_, kLeastElementsPerShare)) {}

  int most_shares() const override { return shares_; }
  int64_t phases() const override { return elements_ == 0 ? 0 : 1; }
  int64_t workspace_bytes() const override { return 0; }

  void run(const Operands& operands, std::byte* /*workspace*/, const Share& share) const override {
    for_each_run(Range{0, elements_}.part(share.index, share.count, kCodecRun),
                 [&](Range run) { gather(operands, run); });
  }

 private:
  // Collects the blocks behind a run of the output, so that short rows are decoded together.
  void gather(const Operands& operands, Range run) const {
    static constexpr RunOfFloats kZeros{};
    const TensorDesc& desc = operands.weights.desc();
    RunOfBlocks staged;
    Range collected{run.begin, run.begin};
    const auto flush = [&] {
      if (collected.size() > 0) decode_into(codec_, staged.data(), operands.out, collected);
    };
    while (collected.end < run.end) {
      const int64_t column = collected.end % desc.k();
      const Range piece = run.from(collected.end, desc.k() - column);
      const int64_t id = operands.input.integer_at(piece.begin / desc.k());
      if (id >= 0 && id < desc.n()) {
        const int64_t first = id * desc.k() + column;
        copy_blocks(operands.weights, blocks_of(*desc.format, {first, first + piece.size()}),
                    staged.data() + desc.format->bytes(collected.size()));
      } else {
        flush();
        if (zero_missing_) write_floats(operands.out, piece, kZeros.data());
        collected.begin = piece.end;
      }
      collected.end = piece.end;
    }
    flush();
  }

  const Codec& codec_;
  int64_t elements_;
  bool zero_missing_;
  int shares_;
};

}  // namespace

std::optional<int64_t> quantize(const Array& values, const Tensor& target, const Threads& threads) {
  const Format& format = *target.desc().format;
  const Codec& codec = codec_of(format);
  std::byte* out = target.writable_data();
  const Range all{0, values.shape().elements()};
  std::atomic<int64_t> first_bad = all.end;
  threads.split(all, kCodecRun, kLeastElementsPerShare, [&](Range part) {
    alignas(kCacheLineBytes) RunOfFloats buffer;
    for_each_run(part, [&](Range run) {
      if (first_bad.load(std::memory_order_relaxed) < run.begin) return;
      const float* floats = read_floats(values, run, buffer.data());
      if (codec.encode(floats, run.size(), out + format.bytes(run.begin))) return;
      int64_t bad = run.begin;
      while (bad + format.block_size < run.end &&
             codec.encode(floats + (bad - run.begin), format.block_size, out + format.bytes(bad))) {
        bad += format.block_size;
      }
      for (int64_t seen = first_bad; bad < seen && !first_bad.compare_exchange_weak(seen, bad);) {
      }
    });
  });
  return first_bad < all.end ? std::optional(first_bad.load()) : std::nullopt;
}

void dequantize(const Tensor& tensor, const Array& out, const Threads& threads) {
  const Codec& codec = codec_of(*tensor.desc().format);
  threads.split({0, out.shape().elements()}, kCodecRun, kLeastElementsPerShare, [&](Range part) {
    RunOfBlocks staged;
    for_each_run(part, [&](Range run) { decode_into(codec, read_blocks(tensor, run, staged), out, run); });
  });
}

double relative_error(const Tensor& tensor, const Array& values, const Threads& threads) {
  struct Squares {
    double error = 0;
    double values = 0;
  };
  // The pieces do not depend on the thread count, so neither does the order of the additions.
  constexpr int64_t kPieceElements = 16 * kCodecRun;
  const Codec& codec = codec_of(*tensor.desc().format);
  const Range all{0, values.shape().elements()};
  std::vector<Squares> pieces(divide_up(all.end, kPieceElements));
  threads.split(all, kPieceElements, kPieceElements, [&](Range part) {
    RunOfBlocks staged;
    RunOfFloats decoded;
    RunOfFloats buffer;
    for_each_run(part, [&](Range run) {
      codec.decode(read_blocks(tensor, run, staged), run.size(), decoded.data());
      const float* exact = read_floats(values, run, buffer.data());
      Squares& piece = pieces[run.begin / kPieceElements];
      for (int64_t i = 0; i < run.size(); ++i) {
        const double value = exact[i];
        piece.error += (decoded[i] - value) * (decoded[i] - value);
        piece.values += value * value;
      }
    });
  });
  Squares total;
  for (const Squares& piece : pieces) total = {total.error + piece.error, total.values + piece.values};
  return total.error == 0 ? 0 : std::sqrt(total.error / total.values);
}

std::unique_ptr<Schedule> schedule_gather(const TensorDesc& weights, int64_t ids, bool zero_missing, int threads) {
  return std::make_unique<GatherSchedule>(weights, ids, zero_missing, threads);
}

}  // namespace nyb::cpu
