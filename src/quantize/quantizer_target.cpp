// Every format's quantizers, compiled once per instruction set.
#include "formats/list.hpp"
#include "quantize/carried_errors.hpp"
#include "quantize/f8_feedback.hpp"
#include "quantize/methods.hpp"
#include "quantize/quantizer.hpp"
#include "quantize/storable_group.hpp"
#include "runtime/dispatch.hpp"

namespace nyb::NYB_TARGET {
namespace {

template <class Format>
bool encode_blocks(const float* values, int64_t count, std::byte* blocks, std::byte* scratch) {
  // Lanes read their values out of order, which a processor's own prefetcher does not follow.
  constexpr int kReadAheadBytes = 8192;
  constexpr int kSize = Format::kGeometry.size;
  for (int64_t left = count / kSize; left > 0; left -= kLanes) {
    const int64_t first = count / kSize - left;
    const LaneOffsets value_lanes(kSize * sizeof(float), left);
    F32 columns[kSize];
    U32 largest{};
    for (int i = 0; i < kSize; i += 4) {
      NYB_UNROLL
      for (int line = 0; line < kLanes / 4; ++line) {
        prefetch<2>(values + first * kSize + i * kLanes + 16 * line, kReadAheadBytes);
      }
      load_float_columns(values + first * kSize + i, value_lanes, columns + i);
      NYB_UNROLL
      for (int j = i; j < i + 4; ++j) largest = larger(largest, magnitude_bits(columns[j]));
    }
    typename Format::Fields block;
    if (max_of_lanes(largest) >= Methods<Format>::kTooLargeBits) return false;
    if (!methods_with<Format>(scratch).fit(columns, block)) return false;
    Format::write(block, {blocks + first * Format::kBytes, LaneOffsets(Format::kBytes, left)});
  }
  return true;
}

template <class Format>
void improve_blocks(const BlockRun& run) {
  constexpr int kSize = Format::kGeometry.size;
  const int64_t count = run.count / kSize;
  for (int64_t first = 0; first < count; first += kLanes) {
    const LaneOffsets value_lanes(4 * kSize, count, first);
    const LaneOffsets weight_lanes([&](int lane) { return 4 * run.offsets[smaller(first + lane, count - 1)]; });
    F32 values[kSize];
    F32 weights[kSize];
    for (int i = 0; i < kSize; i += 4) {
      load_float_columns(run.values + i, value_lanes, values + i);
      load_float_columns(run.importance + i, weight_lanes, weights + i);
    }
    const F32 greatest = normalize(weights, kSize);
    const LaneOffsets lanes(Format::kBytes, count, first);
    typename Format::Fields block{};
    Format::read({run.blocks, lanes}, block);
    methods_with<Format>(run.scratch).improve(values, weights, run.always ? splat(1.0F) : greatest, block);
    Format::write(block, {run.blocks, lanes});
  }
}

void improve_affine(const Coding& coding, const AffineGroups& groups) {
  auto* values = reinterpret_cast<F32*>(groups.scratch);
  F32* weights = values + groups.count;
  for (int64_t i = 0; i < groups.count; ++i) weights[i] = splat(groups.importance[i]);
  if (max_of_lanes(magnitude_bits(normalize(weights, groups.count))) == 0 && !groups.always) return;
  const LaneOffsets lanes(sizeof(QParams), kLanes);
  for (int lane = 0; lane < kSearchRows; lane += kLanes) {
    for (int64_t i = 0; i < groups.count; ++i) values[i] = load<F32>(groups.columns + i * kSearchRows + lane);
    auto* scales = reinterpret_cast<std::byte*>(groups.qparams + lane);
    std::byte* offsets = scales + sizeof(float);
    StorableGroup group(coding, groups.count, {load_lanes<F32>(scales, lanes), load_lanes<F32>(offsets, lanes)});
    search(group, values, weights, splat(1.0F), weights + groups.count);
    store_lanes(scales, lanes, group.qparams(0).scale);
    store_lanes(offsets, lanes, group.qparams(0).offset);
  }
}

template <class Format>
void encode_with_feedback(const FeedbackChunk& job) {
  for (int lane = 0; lane < job.rows; lane += kLanes) feed_blocks(methods_with<Format>(job.scratch), job, lane);
}

void encode_f8_with_feedback(const FeedbackChunk& job) {
  for (int lane = 0; lane < job.rows; lane += kLanes) feed_f8(job, lane);
}

template <class Format>
bool encode_numbers(const float* values, int64_t count, std::byte* numbers, std::byte* /*scratch*/) {
  return encode_plain<Format>(values, count, numbers);
}

template <class Format>
struct QuantizerOf {
  static constexpr Quantizer kValue{encode_blocks<Format>, improve_blocks<Format>, encode_with_feedback<Format>,
                                    kScratchBytes<Format>};
};

template <PlainFormat Format>
struct QuantizerOf<Format> {
  static constexpr Quantizer kValue{encode_numbers<Format>};
};

template <>
struct QuantizerOf<F8E4M3> {
  static constexpr Quantizer kValue{encode_numbers<F8E4M3>, nullptr, encode_f8_with_feedback};
};

}  // namespace

template <>
const Quantizers& exported() {
  static constexpr Quantizers kQuantizers{AllFormats::find<Quantizer, QuantizerOf>, improve_affine, carry_errors};
  return kQuantizers;
}

}  // namespace nyb::NYB_TARGET
