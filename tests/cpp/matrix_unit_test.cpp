// The kernels of AMX and i8mm against the plain reference, bit for bit, in cases that are small enough for an emulator.
// Where the processor has a matrix unit, kernels_test.cpp reaches them too.
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "reference.hpp"
#include "reference_blocks.hpp"

namespace {

using nybble::array;
using namespace reference;

#ifdef __aarch64__
const std::string kUnit = "i8mm";
#else
const std::string kUnit = "amx";
#endif

bool has_matrix_unit() { return nybble::instruction_set() == kUnit; }

// Multiplies the first rows of x, for each count, on the calling thread.
testing::AssertionResult multiplies_right(const Matrix& matrix, nyb_layout layout, const std::vector<float>& x,
                                          nyb_activations activations, const std::vector<int64_t>& row_counts) {
  const int64_t n = matrix.desc.shape[0];
  const int64_t k = matrix.desc.shape[1];
  const std::vector<float> want = matrix.multiply(x, activations);
  const nybble::Tensor weights = matrix.tensor().to_layout(layout);
  nybble::set_num_threads(1);
  for (const int64_t m : row_counts) {
    std::vector<float> got(m * n);
    nybble::matmul(array(x.data(), {m, k}), weights, array(got.data(), {m, n}), {.activations = activations});
    testing::AssertionResult result = same_bits(got, std::span(want).first(m * n));
    if (!result) return result << " with " << m << " rows";
  }
  return testing::AssertionSuccess();
}

class MatrixUnit : public testing::TestWithParam<nyb_tensor_desc> {
 protected:
  void SetUp() override {
    if (!has_matrix_unit()) GTEST_SKIP() << "this processor cannot run " << kUnit;
  }
};

// This also fails if the kernel has failed its trial, after which the other cases would pass without it.
TEST_P(MatrixUnit, TakesManyRowsButNotOne) {
  const std::string name = kUnit + "_gemm";
  for (const nyb_layout layout : {NYB_LAYOUT_ROWS, NYB_LAYOUT_PACKED}) {
    const nyb_tensor_desc weights = nybble::describe(GetParam().format, {64, 256}, layout);
    EXPECT_EQ(nybble::Plan::matmul(weights, 16, NYB_ACTIVATIONS_INT8, 1).kernel().name, name);
    EXPECT_NE(nybble::Plan::matmul(weights, 1, NYB_ACTIVATIONS_INT8, 1).kernel().name, name);
  }
}

// AMX's tiles have 16 rows and come in pairs, and i8mm's have 2, 4 or 6. Both take vectors of outputs in pairs.
TEST_P(MatrixUnit, EdgesOfTiles) {
  const int64_t k = ragged_depth(GetParam());
  EXPECT_TRUE(multiplies_right(Matrix(GetParam(), 35, k), NYB_LAYOUT_PACKED, random_floats(49 * k, 1),
                               NYB_ACTIVATIONS_INT8, {16, 17, 32, 33, 49}));
}

TEST_P(MatrixUnit, WholeMacroTileInEachLayout) {
  const Matrix matrix(GetParam(), 72, 256);
  for (const nyb_layout layout : layouts_of(matrix.desc))
    EXPECT_TRUE(multiplies_right(matrix, layout, random_floats(18 * 256, 1), NYB_ACTIVATIONS_INT8, {18})) << layout;
}

// Rows that have a residual in a chunk are gathered, so their counts lead to both kernels within one product.
TEST_P(MatrixUnit, Residuals) {
  EXPECT_TRUE(multiplies_right(Matrix(GetParam(), 5, 1024), NYB_LAYOUT_PACKED, with_outliers(35, 1024),
                               NYB_ACTIVATIONS_AUTO, {9, 35}));
}

// Blocks whose bytes are all the same reach the ends of the levels and the factors, and the last two rows of x are at
// their peak throughout. The other rows are at their peak with the signs of one row of weights.
TEST_P(MatrixUnit, LargestSums) {
  const nyb_format_info info = nybble::format_info(GetParam().format);
  const std::vector<uint8_t> fills{0x00, 0xff, 0x80, 0x7f, 0x88, 0x77, 0xaa, 0x55};
  Matrix matrix(GetParam(), 2 * std::ssize(fills), 256);
  for (int64_t at = 0; at < std::ssize(matrix.bytes); at += info.block_bytes) {
    // A byte is left random if the fill would change the scale or the offset.
    uint8_t* block = &matrix.bytes[at];
    const size_t row = at / (std::ssize(matrix.bytes) / matrix.desc.shape[0]);
    const Element before = block_element(GetParam().format, block, 0);
    for (int i = 0; i < info.block_bytes; ++i) {
      const bool in_front = i < info.block_bytes * 7 / 8;  // Q6_K's and Q3_K's factors lie behind
      const uint8_t was = std::exchange(block[i], row < fills.size() || !in_front ? fills[row % fills.size()] : 0);
      const Element after = block_element(GetParam().format, block, 0);
      if (after.scale != before.scale || after.offset != before.offset) block[i] = was;
    }
  }
  std::vector<float> x = matrix.decode();
  for (float& value : x) value = value < 0 ? -1 : 1;
  x.insert(x.end(), 256, 1.0F);
  x.insert(x.end(), 256, -1.0F);
  EXPECT_TRUE(multiplies_right(matrix, NYB_LAYOUT_PACKED, x, NYB_ACTIVATIONS_INT8, {std::ssize(x) / 256}));
}

std::vector<nyb_tensor_desc> served_kinds() {
  std::vector<nyb_tensor_desc> kinds = all_kinds();
  std::erase_if(kinds, [](const nyb_tensor_desc& kind) {
    return nybble::format_info(kind.format).family != NYB_FAMILY_BLOCKS || kind.format == NYB_NVFP4;
  });
  return kinds;
}

INSTANTIATE_TEST_SUITE_P(Formats, MatrixUnit, testing::ValuesIn(served_kinds()),
                         [](const auto& test) { return name_of(test.param); });

#if defined(__x86_64__) && defined(__linux__)
testing::AssertionResult multiplies_many_rows(nyb_format format) {
  return multiplies_right(Matrix(format, 19, 256), NYB_LAYOUT_PACKED, random_floats(20 * 256, 1), NYB_ACTIVATIONS_INT8,
                          {20});
}

using Configuration = std::array<uint8_t, 64>;

Configuration current_configuration() {
  Configuration bytes{};
  asm volatile("sttilecfg %0" : "=m"(bytes));
  return bytes;
}

// Each case has a thread of its own, which starts with no configuration.
TEST(MatrixUnitOfIntel, ReleasesTheTiles) {
  if (!has_matrix_unit()) GTEST_SKIP() << "this processor cannot run " << kUnit;
  std::jthread([] {
    EXPECT_TRUE(multiplies_many_rows(NYB_Q4_K));
    EXPECT_EQ(current_configuration(), Configuration{});
  });
}

TEST(MatrixUnitOfIntel, KeepsTheConfigurationOfAHost) {
  if (!has_matrix_unit()) GTEST_SKIP() << "this processor cannot run " << kUnit;
  std::jthread([] {
    Configuration hosts{1};
    hosts[16] = 12;  // the first register has 5 rows of 12 bytes, and the others have none
    hosts[48] = 5;
    for (const nyb_format format : {NYB_Q4_K, NYB_Q4_0}) {
      asm volatile("ldtilecfg %0" : : "m"(hosts));
      EXPECT_TRUE(multiplies_many_rows(format));
      EXPECT_EQ(current_configuration(), hosts);
    }
  });
}

// Linux refuses AMX to a process whose signal stack could not hold the tiles.
[[noreturn]] void multiply_with_a_small_signal_stack() {
  static std::array<std::byte, 8 << 10> memory;
  const stack_t stack{memory.data(), 0, memory.size()};
  if (sigaltstack(&stack, nullptr) != 0 || !multiplies_many_rows(NYB_Q4_K)) std::exit(1);
  std::fprintf(stderr, "multiplied with %s", nybble::instruction_set());
  std::exit(0);
}

// The statement runs in a new process, which must not have chosen its instruction set yet. So this can skip only after.
TEST(MatrixUnitOfIntel, IsLeftAloneIfLinuxRefuses) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(multiply_with_a_small_signal_stack(), testing::ExitedWithCode(0), "multiplied with (avx|scalar)");
  if (!has_matrix_unit()) GTEST_SKIP() << "this processor cannot run " << kUnit;
}
#endif

}  // namespace
