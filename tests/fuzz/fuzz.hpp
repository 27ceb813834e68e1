// What the fuzzers share. Beside the sanitizers' reports, a finding is a wrong result, or an internal error.
#pragma once

#include <bit>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "nybble/nybble.hpp"

namespace fuzz {

// Parts the two shards that an input of the GGUF fuzzer may hold.
constexpr std::string_view kNextShard = "<next shard>";

// What starts an input of the MNN fuzzer. The tiles and the table follow.
struct MnnHeader {
  uint8_t is_int8;
  uint8_t asymmetric;
  uint8_t half_table;
  uint8_t layout;
  float coef;
  int64_t n;
  int64_t k;
  int64_t group_size;
};

inline void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "Finding: %s. The last error was: %s\n", what, nyb_last_error());
  std::abort();
}

// Whether the library did the work. If not, it must have blamed the input.
template <class Work>
bool accepted(Work work) {
  try {
    work();
    return true;
  } catch (const nybble::Error& error) {
    require(error.status() != NYB_ERROR_INTERNAL && error.status() != NYB_ERROR_MEMORY, "the error is not the input's");
    require(std::ranges::none_of(std::string_view(error.what()), [](unsigned char c) { return c < ' '; }),
            "the message has a control character");
    return false;
  }
}

inline nybble::Extents shape_of(const nyb_tensor_desc& desc) { return {desc.shape, static_cast<size_t>(desc.rank)}; }

inline std::vector<float> decoded(const nybble::Tensor& tensor) {
  const nyb_tensor_desc desc = tensor.desc();
  size_t elements = 1;
  for (const int64_t extent : shape_of(desc)) elements *= extent;
  std::vector<float> values(elements);
  nyb_array out{sizeof(out), nullptr, NYB_F32, desc.rank, {}, {}, NYB_CPU, 0};  // an empty one's strides could overflow
  std::ranges::copy(shape_of(desc), out.shape);
  nybble::dequantize(tensor, elements == 0 ? out : nybble::array(values.data(), shape_of(desc)));
  return values;
}

inline bool same_bits(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(a, b, [](float x, float y) {
    return std::bit_cast<uint32_t>(x) == std::bit_cast<uint32_t>(y) || (std::isnan(x) && std::isnan(y));
  });
}

}  // namespace fuzz
