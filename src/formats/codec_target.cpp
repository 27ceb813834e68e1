// Every format's codec, compiled once per instruction set.
#include "formats/codec.hpp"
#include "formats/list.hpp"
#include "runtime/dispatch.hpp"

namespace nyb::NYB_TARGET {
namespace {

// No f16 scale reaches this far, and below it no quantizer's arithmetic overflows.
constexpr uint32_t kTooLargeBits = __builtin_bit_cast(uint32_t, 0x1p32F);

template <class Format>
bool encode_blocks(const float* values, int64_t count, std::byte* blocks) {
  constexpr Geometry kGeometry = Format::kGeometry;
  for (int64_t left = count / kGeometry.size; left > 0; left -= kLanes) {
    const int64_t first = count / kGeometry.size - left;
    const LaneOffsets value_lanes(kGeometry.size * sizeof(float), left);
    F32 columns[kGeometry.size];
    U32 largest{};
    for (int i = 0; i < kGeometry.size; i += 4) {
      U32 words[4];
      load_columns(reinterpret_cast<const std::byte*>(values + first * kGeometry.size + i), value_lanes.bytes, words);
      NYB_UNROLL
      for (int j = 0; j < 4; ++j) {
        columns[i + j] = from_bits(words[j]);
        largest = larger(largest, magnitude_bits(columns[i + j]));
      }
    }
    if (max_of_lanes(largest) >= (kGeometry.exponent_scale ? kInfinityBits : kTooLargeBits)) return false;

    Block<kGeometry> block;
    Format::fit(columns, block);
    largest = magnitude_bits(scale_of<kGeometry>(block.halves[0]));
    if constexpr (kGeometry.has_offset()) largest = larger(largest, magnitude_bits(from_half(block.halves[1])));
    if (max_of_lanes(largest) >= kInfinityBits) return false;
    Format::write(block, {blocks + first * Format::kBytes, LaneOffsets(Format::kBytes, left)});
  }
  return true;
}

template <class Format>
void decode_blocks(const std::byte* blocks, int64_t count, float* values) {
  constexpr Geometry kGeometry = Format::kGeometry;
  for (int64_t left = count / kGeometry.size; left > 0; left -= kLanes) {
    const int64_t first = count / kGeometry.size - left;
    Block<kGeometry> block;
    Format::read({blocks + first * Format::kBytes, LaneOffsets(Format::kBytes, left)}, block);
    const LaneOffsets value_lanes(kGeometry.size * sizeof(float), left);
    decode_weights(block, 0, kGeometry.size, [&](int index, const F32* weights) {
      const U32 words[4] = {to_bits(weights[0]), to_bits(weights[1]), to_bits(weights[2]), to_bits(weights[3])};
      store_columns(reinterpret_cast<std::byte*>(values + first * kGeometry.size + index), value_lanes.bytes, words);
    });
  }
}

template <class Format>
struct CodecOf {
  static constexpr Codec kValue{encode_blocks<Format>, decode_blocks<Format>};
};

template <PlainFormat Format>
struct CodecOf<Format> {
  static constexpr Codec kValue{encode_plain<Format>, decode_plain<Format>};
};

}  // namespace

template <>
const Codecs& exported() {
  static constexpr Codecs kCodecs{AllFormats::find<Codec, CodecOf>};
  return kCodecs;
}

}  // namespace nyb::NYB_TARGET
