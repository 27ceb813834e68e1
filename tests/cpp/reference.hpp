// The formats and the products' arithmetic, written plainly, one element at a time, with none of the library's code.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <span>
#include <vector>

#include "kinds.hpp"

namespace reference {

// The same values on every platform: roughly normal, with a variance of 1.
std::vector<float> random_floats(int64_t count, uint32_t seed);

// Rows of those. Of every four chunks of 256, the second has a large outlier in each row, the first and the third have
// one of any size in most rows, and the last has none.
std::vector<float> with_outliers(int64_t m, int64_t k);

struct Matrix {
  // Random codes and group factors, under scales of either sign. `kind` gives all but the shape.
  Matrix(const nyb_tensor_desc& kind, int64_t n, int64_t k);
  Matrix(nyb_format format, int64_t n, int64_t k) : Matrix(nybble::describe(format, {}), n, k) {}
  explicit Matrix(const nybble::Tensor& rows);

  nybble::Tensor tensor() const { return nybble::Tensor::wrap_const(desc, std::as_bytes(std::span(bytes))); }
  std::vector<float> decode() const;
  std::vector<float> multiply(std::span<const float> x, nyb_activations activations) const;
  // Of two per-tensor matrices.
  std::vector<int32_t> multiply(const Matrix& x) const;

  nyb_tensor_desc desc;
  std::vector<uint8_t> bytes;
};

testing::AssertionResult same_bits(std::span<const float> got, std::span<const float> want);

// Matches a callable that throws a nybble::Error with this status and these words.
inline auto fails(nyb_status status, const char* words) {
  return testing::Throws<nybble::Error>(
      testing::AllOf(testing::Property(&nybble::Error::status, status),
                     testing::Property(&nybble::Error::what, testing::HasSubstr(words))));
}

}  // namespace reference
