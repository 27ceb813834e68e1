// A format's codebook as its quantizers see it. This is all run-time data, so one quantizer serves every format.
//
// They work on *octets*: eight weights that share a byte of signs, which are one vector of 8 or two vectors of 4.
#pragma once

#include "formats/codebooks/codebook_format.hpp"
#include "quantize/codebooks/scan_plan.hpp"

namespace nyb::NYB_TARGET {

constexpr int kBlockOctets = kCodebookBlockSize / 8;
constexpr int kMostGroups = 16;
constexpr int kMostGroupOctets = 4;

// What is stored for an octet in each lane.
struct Octet {
  U32 bits;

  NYB_INLINE static Octet of(const U32* entries, U32 signs) { return {entries[0] | entries[1] << 12 | signs << 24}; }
  NYB_INLINE U32 entry(int vector) const { return bits >> (12 * vector) & 0xfffU; }
  NYB_INLINE U32 signs() const { return bits >> 24; }
};

// One block in each lane.
struct OctetBlock {
  Octet octets[kBlockOctets];
  F32 factors[kMostGroups];
  F32 half;

  template <HasCodebook Format>
  NYB_FUNCTION static OctetBlock of(const typename Format::Fields& fields) {
    constexpr int kVectors = 8 / Format::kCodebook.vector_size;
    OctetBlock block{};
    for (int i = 0; i < kBlockOctets; ++i) {
      const U32 entries[2] = {fields.entries[kVectors * i], kVectors == 2 ? fields.entries[2 * i + 1] : U32{}};
      block.octets[i] = Octet::of(entries, fields.signs[i / 4] >> (i % 4 * 8));
    }
    for (int i = 0; i < Format::kCodebook.groups; ++i) block.factors[i] = to_float(fields.factors[i]);
    block.half = from_half(fields.halves[0]);
    return block;
  }

  template <HasCodebook Format>
  NYB_FUNCTION typename Format::Fields fields() const {
    constexpr int kVectors = 8 / Format::kCodebook.vector_size;
    typename Format::Fields result{};
    for (int i = 0; i < kBlockOctets; ++i) {
      for (int vector = 0; vector < kVectors; ++vector) result.entries[kVectors * i + vector] = octets[i].entry(vector);
      result.signs[i / 4] |= octets[i].signs() << (i % 4 * 8);
    }
    for (int i = 0; i < Format::kCodebook.groups; ++i) result.factors[i] = truncate(factors[i]);
    result.halves[0] = to_half(half);
    return result;
  }
};

// The CPU builds it. It has no pointers, so a copy of its bytes serves a GPU.
class Codebook {
 public:
  const CodebookShape shape;
  const int entries;
  const int digits;  // how many values a digit can have

  template <HasCodebook Format>
  static const Codebook& of() {
    static const Codebook codebook(Format{});
    return codebook;
  }

  NYB_FUNCTION int group_size() const { return kCodebookBlockSize / shape.groups; }
  NYB_FUNCTION int group_octets() const { return kBlockOctets / shape.groups; }
  NYB_INLINE F32 scale_of(F32 half, F32 factor) const { return half * shape.unit * factor; }
  // The largest scale that a group can have where the half is 1.
  NYB_FUNCTION float top_scale() const { return shape.unit * static_cast<float>(shape.top_factor); }

  NYB_INLINE F32 factor_near(F32 real) const {
    const F32 within = clamp(real, 1, static_cast<float>(shape.top_factor));
    return nearest((within - 1.0F) * 0.5F) * 2.0F + 1.0F;
  }

  // Whether a sign bit shifts the levels down, rather than negating them.
  NYB_FUNCTION bool shifts() const { return shape.signs == Signs::kByVector || shape.signs == Signs::kByGroup; }
  NYB_FUNCTION float shift() const { return static_cast<float>(table_.bytes[8] - table_.bytes[0]); }
  // These two are the levels where the sign bit is clear.
  NYB_FUNCTION float level(int digit) const { return levels_[digit]; }
  NYB_FUNCTION const float* levels_of(int pattern) const { return pattern_levels_[pattern]; }
  NYB_FUNCTION float top_level() const { return levels_[digits - 1]; }

  NYB_FUNCTION const ScanPlan& plan() const { return plan_; }
  // Gives an entry's front pattern, or with a `half` of 1 its back.
  NYB_FUNCTION int pattern_of(int entry, int half) const { return patterns_[entry][half]; }

  // Takes the front in bits 7 to 13, and the back in the bits below.
  NYB_INLINE U32 entry_of(U32 patterns) const {
    return gather(numbers_, (patterns >> 7 & 127U) * uint32_t{kMostPatterns} + (patterns & 127U));
  }

  [[gnu::noinline]] NYB_FUNCTION void decode(Octet octet, F32* levels) const {
    const U32 first = gather(digit_quads_, octet.entry(0));
    const U32 quads[2] = {first, shape.vector_size == 8 ? first >> 4 : gather(digit_quads_, octet.entry(1))};
    NYB_UNROLL
    for (int quad = 0; quad < 2; ++quad) {
      // The product puts bit i of the four signs at bit 8i + 3, which picks the second half of the table.
      const U32 signs = (octet.signs() >> (4 * quad) & 15U) * 0x01020408U & 8 * kEachByte;
      const U32 bytes = lookup(table_.bytes, (quads[quad] & 7 * kEachByte) | signs);
      NYB_UNROLL
      for (int i = 0; i < 4; ++i)
        levels[4 * quad + i] = to_float(byte_of(bytes, i) - static_cast<uint32_t>(table_.zero));
    }
  }

 private:
  static constexpr int kMostEntries = 2048;

  template <nyb_format kFormat, int kBytes, const auto& kEntries, LevelTable kTable, CodebookShape kShape>
  [[gnu::noinline]] explicit Codebook(CodebookFormat<kFormat, kBytes, kEntries, kTable, kShape> format)
      : Codebook(kShape, kTable, DigitQuads(kEntries, kShape.vector_size).words, format.kEntries) {}

  [[gnu::noinline]] Codebook(CodebookShape format_shape, const LevelTable& table, const uint32_t* digit_quads,
                             int count)
      : shape(format_shape), entries(count), digits(shape.vector_size == 8 ? 3 : 8), table_(table) {
    for (int digit = 0; digit < digits; ++digit) levels_[digit] = static_cast<float>(table.bytes[digit] - table.zero);
    const int half = shape.vector_size / 2;
    for (int pattern = 0; pattern < kMostPatterns; ++pattern) {
      for (int i = 0, rest = pattern; i < half; ++i, rest /= digits)
        pattern_levels_[pattern][i] = levels_[rest % digits];
    }

    for (int entry = 0; entry < entries; ++entry) {
      digit_quads_[entry] = digit_quads[entry];
      uint8_t* patterns = patterns_[entry];
      for (int i = shape.vector_size - 1; i >= 0; --i) {
        const uint32_t digit = digit_quads[entry] >> (i % 4 * 8 + i / 4 * 4) & 15U;
        patterns[i / half] = static_cast<uint8_t>(patterns[i / half] * digits + digit);
      }
      numbers_[patterns[0] * kMostPatterns + patterns[1]] = entry;
      plan_.add_entry(patterns[0], patterns[1]);
    }
    plan_.finish();
  }

  LevelTable table_;
  uint32_t digit_quads_[kMostEntries] = {};
  float levels_[8] = {};
  float pattern_levels_[kMostPatterns][4] = {};
  ScanPlan plan_;
  uint8_t patterns_[kMostEntries][2] = {};
  uint32_t numbers_[kMostPatterns * kMostPatterns] = {};
};

}  // namespace nyb::NYB_TARGET
