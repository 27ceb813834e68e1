#include "reference.hpp"

#include <bit>
#include <cmath>
#include <random>

namespace reference {
namespace {

// A weight is (scale * group_scale) * level + offset * offset_factor.
struct Element {
  float scale;
  int group_scale;
  int level;
  float offset = 0;
  int offset_factor = 0;
};

float half_at(const uint8_t* bytes) {
  const int exponent = bytes[1] >> 2 & 31;
  const int fraction = (bytes[1] & 3) << 8 | bytes[0];
  const auto size =
      static_cast<float>(exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25));
  return bytes[1] >= 128 ? -size : size;
}

int nibble(int byte, int which) { return byte >> (4 * which) & 15; }

Element offset_k_element(const uint8_t* block, int e, bool five_bits) {
  const uint8_t* record = block + 4;
  const int j = e / 32;
  const int scale = j < 4 ? record[j] % 64 : nibble(record[j + 4], 0) + 16 * (record[j - 4] / 64);
  const int depth = j < 4 ? record[j + 4] % 64 : nibble(record[j + 4], 1) + 16 * (record[j] / 64);
  const int low = nibble(block[(five_bits ? 48 : 16) + 32 * (e / 64) + e % 32], j % 2);
  const int high = five_bits ? block[16 + e % 32] >> j & 1 : 0;
  return {half_at(block), scale, low + 16 * high, -half_at(block + 2), depth};
}

Element element(nyb_format format, const uint8_t* block, int e) {
  const auto code = [&](int at) { return nibble(block[at + e % 16], e / 16); };
  const auto fifth = [&](int at) { return 16 * (block[at + e / 8] >> (e % 8) & 1); };
  const auto two_bits = [&](int at) { return block[at + 32 * (e / 128) + e % 32] >> (2 * (e / 32 % 4)) & 3; };
  constexpr int kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  constexpr int kFp4[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  switch (format) {
    case NYB_Q4_0: return {half_at(block), 1, code(2) - 8};
    case NYB_Q4_1: return {half_at(block), 1, code(4), half_at(block + 2), 1};
    case NYB_Q5_0: return {half_at(block), 1, code(6) + fifth(2) - 16};
    case NYB_Q5_1: return {half_at(block), 1, code(8) + fifth(4), half_at(block + 2), 1};
    case NYB_Q8_0: return {half_at(block), 1, static_cast<int8_t>(block[2 + e])};
    case NYB_Q4_K: return offset_k_element(block, e, false);
    case NYB_Q5_K: return offset_k_element(block, e, true);
    case NYB_Q6_K: {
      const int low = nibble(block[64 * (e / 128) + e % 64], e / 64 % 2);
      return {half_at(block + 208), static_cast<int8_t>(block[192 + e / 16]), low + 16 * two_bits(128) - 32};
    }
    case NYB_Q2_K:
      return {half_at(block + 80), nibble(block[e / 16], 0), two_bits(16), -half_at(block + 82),
              nibble(block[e / 16], 1)};
    case NYB_Q3_K: {
      const int i = e / 16;
      const int scale = nibble(block[96 + i % 8], i / 8) + 16 * (block[104 + i % 4] >> (2 * (i / 4)) & 3) - 32;
      return {half_at(block + 108), scale, two_bits(32) + 4 * (block[e % 32] >> (e / 32) & 1) - 4};
    }
    case NYB_IQ4_NL: return {half_at(block), 1, kIq4[code(2)]};
    case NYB_IQ4_XS: {
      const int j = e / 32;
      const int scale = nibble(block[4 + j / 2], j % 2) + 16 * (block[2 + j / 4] >> (2 * (j % 4)) & 3) - 32;
      return {half_at(block), scale, kIq4[nibble(block[8 + 16 * j + e % 16], e / 16 % 2)]};
    }
    case NYB_MXFP4: return {std::ldexp(1.0F, block[0] - 128), 1, kFp4[code(1)]};
    default: throw std::logic_error("the reference does not know this format");
  }
}

bool has_offset(nyb_format format) {
  return format == NYB_Q4_1 || format == NYB_Q5_1 || format == NYB_Q4_K || format == NYB_Q5_K;
}

// One plane of one output.
float integer_product(nyb_format format, const uint8_t* blocks, std::span<const float> x, int plane) {
  const nyb_format_info info = nybble::format_info(format);
  float sum = 0;
  for (; !x.empty(); x = x.subspan(info.block_size), blocks += info.block_bytes) {
    float largest = 0;
    for (const float value : x.first(info.block_size)) largest = std::max(largest, std::abs(value));
    int products = 0;
    int offsets = 0;
    Element weight{};
    for (int e = 0; e < info.block_size; ++e) {
      const float exact = largest == 0 ? 0 : x[e] * (127 / largest);
      const auto code = static_cast<int>(std::nearbyint(plane == 0 ? exact : (exact - std::nearbyint(exact)) * 254));
      weight = element(format, blocks, e);
      products += weight.group_scale * weight.level * code;
      offsets += weight.offset_factor * code;
    }
    float term = static_cast<float>(products) * weight.scale;
    if (has_offset(format)) term = std::fma(static_cast<float>(offsets), weight.offset, term);
    sum = std::fma(term, largest / (plane == 0 ? 127.0F : 127.0F * 254), sum);
  }
  return sum;
}

}  // namespace

std::vector<nyb_format> quantized_formats() {
  std::vector<nyb_format> formats = nybble::formats();
  std::erase_if(formats, [](nyb_format format) {
    const nyb_format_info info = nybble::format_info(format);
    return info.computable == 0 || info.block_size == 1;
  });
  return formats;
}

std::vector<float> random_floats(int64_t count, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) {
    for (int i = 0; i < 3; ++i) value += static_cast<float>(random()) * 0x1p-31F - 1;
  }
  return values;
}

Matrix::Matrix(nyb_format format, int64_t n, int64_t k)
    : desc(nybble::describe(format, {n, k})), bytes(nybble::tensor_bytes(desc)) {
  std::mt19937 random(7);
  for (uint8_t& byte : bytes) byte = static_cast<uint8_t>(random());
  for (size_t block = 0; block < bytes.size(); block += nybble::format_info(format).block_bytes) {
    bytes[block + (format == NYB_Q6_K ? 209 : 1)] &= 0xbf;  // a smaller exponent, so no infinity or NaN
    if (has_offset(format)) bytes[block + 3] &= 0xbf;
  }
}

Matrix::Matrix(const nybble::Tensor& rows) : desc(rows.desc()), bytes(rows.bytes().size()) {
  std::ranges::transform(rows.bytes(), bytes.begin(), std::to_integer<uint8_t>);
}

std::vector<float> Matrix::decode() const {
  const nyb_format_info info = nybble::format_info(desc.format);
  std::vector<float> values;
  for (size_t block = 0; block < bytes.size(); block += info.block_bytes) {
    for (int e = 0; e < info.block_size; ++e) {
      const Element weight = element(desc.format, &bytes[block], e);
      values.push_back(weight.scale * static_cast<float>(weight.group_scale) * static_cast<float>(weight.level));
      if (has_offset(desc.format)) values.back() += weight.offset * static_cast<float>(weight.offset_factor);
    }
  }
  return values;
}

std::vector<float> Matrix::multiply(std::span<const float> x, nyb_activations activations) const {
  const int64_t n = desc.shape[0];
  const int64_t k = desc.shape[1];
  const std::vector<float> weights = decode();
  std::vector<float> out;
  for (; !x.empty(); x = x.subspan(k)) {
    for (int64_t output = 0; output < n; ++output) {
      const uint8_t* blocks = &bytes[bytes.size() / n * output];
      float sum = 0;
      if (activations == NYB_ACTIVATIONS_FLOAT) {
        for (int64_t i = 0; i < k; ++i) sum = std::fma(x[i], weights[output * k + i], sum);
      } else {
        sum = integer_product(desc.format, blocks, x.first(k), 0);
        if (activations == NYB_ACTIVATIONS_INT16) sum += integer_product(desc.format, blocks, x.first(k), 1);
      }
      out.push_back(sum);
    }
  }
  return out;
}

testing::AssertionResult same_bits(std::span<const float> got, std::span<const float> want) {
  if (got.size() != want.size()) return testing::AssertionFailure() << got.size() << " values, not " << want.size();
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::bit_cast<uint32_t>(got[i]) != std::bit_cast<uint32_t>(want[i])) {
      return testing::AssertionFailure() << "value " << i << " is " << got[i] << ", not " << want[i];
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace reference
