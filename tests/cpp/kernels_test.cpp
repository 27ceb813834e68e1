// Every format's kernels against the plain reference, bit for bit. CTest runs this once per instruction set.
#include <cstdlib>
#include <numeric>

#include "reference.hpp"

namespace {

using nybble::array;
using reference::Matrix;
using reference::random_floats;
using reference::same_bits;

constexpr nyb_activations kModes[] = {NYB_ACTIVATIONS_INT8, NYB_ACTIVATIONS_INT16, NYB_ACTIVATIONS_FLOAT};
constexpr nyb_layout kLayouts[] = {NYB_LAYOUT_ROWS, NYB_LAYOUT_PACKED};

class Kernels : public testing::TestWithParam<nyb_format> {
 protected:
  void SetUp() override {
    const char* wanted = std::getenv("NYBBLE_ISA");
    if (wanted != nullptr && std::string_view(wanted) != nybble::instruction_set()) {
      GTEST_SKIP() << "this processor cannot run " << wanted;
    }
  }

  static int64_t block_size() { return nybble::format_info(GetParam()).block_size; }

  static void check_products(int64_t n, int64_t k, const std::vector<int64_t>& row_counts) {
    const Matrix matrix(GetParam(), n, k);
    const std::vector<float> x = random_floats(std::ranges::max(row_counts) * k, 1);
    for (const nyb_activations activations : kModes) {
      const std::vector<float> want = matrix.multiply(x, activations);
      for (const nyb_layout layout : kLayouts) {
        const nybble::Tensor weights = matrix.tensor().to_layout(layout);
        for (const int64_t m : row_counts) {
          std::vector<float> got(m * n);
          nybble::matmul(array(x.data(), {m, k}), weights, array(got.data(), {m, n}), {.activations = activations});
          ASSERT_TRUE(same_bits(got, std::span(want).first(m * n)))
              << m << " x " << n << " x " << k << ", activations " << activations << ", layout " << layout;
        }
      }
    }
  }
};

TEST_P(Kernels, SmallProducts) { check_products(19, 256 + block_size(), {1, 3}); }

TEST_P(Kernels, SmallRoundTripStaysNearTheValues) {
  const std::vector<float> values = random_floats(19 * block_size(), 2);
  const nybble::Tensor tensor = nybble::quantize(array(values.data(), {19, block_size()}), GetParam());
  const std::vector<float> decoded = Matrix(tensor).decode();
  // The values lie within +-3, so a 4-bit step is at most 3 / 8, and one value may be clipped by a whole step.
  EXPECT_THAT(decoded, testing::Pointwise(testing::FloatNear(0.375F), values));
}

TEST_P(Kernels, EveryRowCountAroundTheTiles) {
  std::vector<int64_t> row_counts(42);
  std::iota(row_counts.begin(), row_counts.end(), 1);
  nybble::set_num_threads(1);
  check_products(83, 256 + block_size(), row_counts);
}

TEST_P(Kernels, EveryOutputCountAroundTheTiles) {
  nybble::set_num_threads(1);
  for (const int64_t n : {1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65}) check_products(n, block_size(), {1, 35});
}

TEST_P(Kernels, EveryDepthAroundTheChunks) {
  for (const int64_t blocks : {1, 2, 3, 7, 8, 9, 17}) check_products(17, blocks * block_size(), {2, 33});
}

TEST_P(Kernels, SeveralPassesAndShares) {
  for (const int threads : {1, 4, 6}) {
    nybble::set_num_threads(threads);
    check_products(35, 256, {129, 530});
  }
}

TEST_P(Kernels, DecodingPackingAndGathering) {
  for (const int64_t blocks : {1, 7, 8, 9, 16, 17, 33}) {
    const int64_t k = blocks * block_size();
    const Matrix matrix(GetParam(), 18, k);
    const std::vector<float> want = matrix.decode();
    for (const nyb_layout layout : kLayouts) {
      const nybble::Tensor tensor = matrix.tensor().to_layout(layout);
      EXPECT_EQ(Matrix(tensor.to_layout(NYB_LAYOUT_ROWS)).bytes, matrix.bytes);
      std::vector<float> got(want.size());
      nybble::dequantize(tensor, array(got.data(), {18, k}));
      EXPECT_TRUE(same_bits(got, want));
      const int32_t last = 17;
      nybble::gather(tensor, array(&last, {1}), array(got.data(), {1, k}));
      EXPECT_TRUE(same_bits(std::span(got).first(k), std::span(want).last(k)));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, Kernels, testing::ValuesIn(reference::quantized_formats()),
                         [](const auto& test) { return std::string(nybble::format_info(test.param).name); });

}  // namespace
