// Every format's codec, compiled once per instruction set.
#include "formats/codec.hpp"
#include "formats/list.hpp"
#include "runtime/dispatch.hpp"

namespace nyb::NYB_TARGET {
namespace {

// How far ahead floats are asked for. Lanes read theirs out of order, which a processor's own prefetcher does not
// follow.
constexpr int kReadAheadBytes = 8192;
constexpr int kWriteAheadBytes = 2048;

template <class Format>
bool encode_blocks(const float* values, int64_t count, std::byte* blocks) {
  constexpr Geometry kGeometry = Format::kGeometry;
  constexpr int kSize = kGeometry.size;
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
      U32 words[4];
      load_columns(reinterpret_cast<const std::byte*>(values + first * kSize + i), value_lanes.bytes, words);
      NYB_UNROLL
      for (int j = 0; j < 4; ++j) {
        columns[i + j] = from_bits(words[j]);
        largest = larger(largest, magnitude_bits(columns[i + j]));
      }
    }
    if (max_of_lanes(largest) >= kTooLargeBits<kGeometry>) return false;

    Block<kGeometry> block;
    Format::fit(columns, block);
    if (!has_finite_halves(block)) return false;
    Format::write(block, {blocks + first * Format::kBytes, LaneOffsets(Format::kBytes, left)});
  }
  return true;
}

// Blocks are taken apart with one to a lane. Their entries are then turned back while they are still bytes, so that
// floats are made along the row and written in order.
template <class Format>
void decode_blocks(const std::byte* blocks, int64_t count, float* values) {
  constexpr Geometry kGeometry = Format::kGeometry;
  constexpr int kSize = kGeometry.size;
  constexpr int kGroups = kGeometry.groups;
  const LaneOffsets entry_lanes(kSize, kLanes);
  for (int64_t left = count / kSize; left > 0; left -= kLanes, blocks += kLanes * Format::kBytes) {
    Block<kGeometry> block;
    Format::read({blocks, LaneOffsets(Format::kBytes, left)}, block);
    std::byte entries[kLanes * kSize];
    for (int i = 0; i < kSize / 4; i += 4) {
      U32 words[4];
      NYB_UNROLL
      for (int j = 0; j < 4; ++j) words[j] = entries_of<kGeometry>(block.quads[i + j]);
      store_columns(entries + 4 * i, entry_lanes.bytes, words);
    }
    float scales[kGroups][kLanes];
    float offsets[kGroups][kLanes];
    for (int group = 0; group < kGroups; ++group) {
      const auto line = GroupLine<kGeometry>::of(block, group);
      store(scales[group], line.scale);
      store(offsets[group], line.offset);
    }
    for (int lane = 0; lane < smaller<int64_t>(left, kLanes); ++lane, values += kSize) {
      NYB_UNROLL
      for (int i = 0; i < kSize; i += kLanes) {
        const int group = i / kGeometry.group_size();
        const GroupLine<kGeometry> line{splat(scales[group][lane]), splat(offsets[group][lane])};
        if (i % 16 == 0) prefetch<1>(values + i, kWriteAheadBytes);
        store(values + i, line.weight(load_bytes(entries + lane * kSize + i)));
      }
    }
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
