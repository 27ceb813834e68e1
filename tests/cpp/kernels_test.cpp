// Every format's kernels in every layout against the plain reference, bit for bit. CTest runs this once per instruction
// set.
#include <cstdlib>
#include <cstring>
#include <functional>
#include <numeric>

#include "reference.hpp"
#include "system_calls.hpp"

namespace {

using nybble::array;
using namespace reference;

class Kernels : public testing::TestWithParam<nyb_tensor_desc> {
 protected:
  void SetUp() override {
    const char* wanted = std::getenv("NYBBLE_ISA");
    if (wanted != nullptr && std::string_view(wanted) != nybble::instruction_set()) {
      GTEST_SKIP() << "this processor cannot run " << wanted;
    }
  }

  // A length that leaves the affine formats' rows ragged.
  static int64_t block_size() {
    return nybble::format_info(GetParam().format).block_size == 1 ? 37
                                                                  : nybble::format_info(GetParam().format).block_size;
  }

  static void check_products(int64_t n, int64_t k, const std::vector<int64_t>& row_counts) {
    const Matrix matrix(GetParam(), n, k);
    const std::vector<float> plain = random_floats(std::ranges::max(row_counts) * k, 1);
    const std::vector<float> spiked = with_outliers(std::ranges::max(row_counts), k);
    for (const nyb_activations activations :
         {NYB_ACTIVATIONS_AUTO, NYB_ACTIVATIONS_INT8, NYB_ACTIVATIONS_INT16, NYB_ACTIVATIONS_FLOAT}) {
      if (activations != NYB_ACTIVATIONS_FLOAT && !takes_integers(GetParam())) continue;
      const std::vector<float>& x = activations == NYB_ACTIVATIONS_AUTO ? spiked : plain;
      const std::vector<float> want = matrix.multiply(x, activations);
      for (const nyb_layout layout : layouts_of(matrix.desc)) {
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

TEST_P(Kernels, SmallProducts) { check_products(19, ragged_depth(GetParam()), {1, 3}); }

TEST_P(Kernels, SmallProductOfOneRowAndAWholeMacroTile) { check_products(67, block_size(), {1}); }

TEST_P(Kernels, SmallProductsOfWholeEights) { check_products(24, block_size(), {2}); }

// The row counts up to 64 at which a plan for weights of this kind picks the kernel, if they are packed or else in
// rows.
std::vector<int64_t> rows_that_pick(const nyb_kernel_info& kernel, const nyb_tensor_desc& kind,
                                    nyb_activations activations) {
  nyb_tensor_desc weights = shaped(kind, {64, 256});
  const nyb_format input = activations == NYB_ACTIVATIONS_EXACT ? NYB_QINT8 : NYB_F32;
  std::vector<int64_t> rows;
  for (const nyb_layout layout : {NYB_LAYOUT_PACKED, NYB_LAYOUT_ROWS}) {
    if (!rows.empty() || (nybble::format_info(kind.format).layouts >> layout & 1) == 0) continue;
    weights.layout = layout;
    for (int64_t m = 1; m <= 64; ++m) {
      if (std::string_view(nybble::Plan::matmul(weights, m, activations, 1).kernel(input).name) == kernel.name)
        rows.push_back(m);
    }
  }
  return rows;
}

// Each kernel runs with the fewest and the most rows that pick it, and with outputs below, at and above its tile.
TEST_P(Kernels, EveryRowOfTheTable) {
  nybble::set_num_threads(1);
  for (const nyb_kernel_info& kernel : nybble::kernels()) {
    std::vector<int64_t> rows = rows_that_pick(kernel, GetParam(), NYB_ACTIVATIONS_FLOAT);
    if (rows.empty() && takes_integers(GetParam())) rows = rows_that_pick(kernel, GetParam(), NYB_ACTIVATIONS_INT8);
    if (rows.empty()) continue;
    SCOPED_TRACE(kernel.name);
    for (const int beyond : {-1, 0, 1})
      check_products(kernel.tile_outputs + beyond, ragged_depth(GetParam()), {rows.front(), rows.back()});
  }
}

TEST(KernelTable, SomePlanPicksEachRow) {
  for (const nyb_kernel_info& kernel : nybble::kernels()) {
    const auto picks = [&](const nyb_tensor_desc& kind) {
      const auto with = [&](nyb_activations activations) { return !rows_that_pick(kernel, kind, activations).empty(); };
      return with(NYB_ACTIVATIONS_FLOAT) ||
             (takes_integers(kind) && (with(NYB_ACTIVATIONS_INT8) || (kind.scale != 0 && with(NYB_ACTIVATIONS_EXACT))));
    };
    EXPECT_TRUE(std::ranges::any_of(all_kinds(), picks)) << kernel.name;
  }
}

TEST_P(Kernels, EveryRowCountAroundTheTiles) {
  std::vector<int64_t> row_counts(54);  // a whole tile past the last change of kernel
  std::iota(row_counts.begin(), row_counts.end(), 1);
  nybble::set_num_threads(1);
  check_products(GetParam().format == NYB_Q4_K ? 88 : 83, ragged_depth(GetParam()), row_counts);
}

TEST_P(Kernels, EveryOutputCountAroundTheTiles) {
  nybble::set_num_threads(1);
  for (const int64_t n : {1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65})
    check_products(n, block_size(), {1, 4, 51});
}

TEST_P(Kernels, EveryDepthAroundTheChunks) {
  for (const int64_t blocks : {1, 2, 3, 7, 8, 9, 17}) check_products(17, blocks * block_size(), {2, 49});
}

TEST_P(Kernels, RunsOfChunksWithAndWithoutResiduals) { check_products(67, 6 * 256, {1, 2, 5, 13, 80}); }

// Each activation is at its peak, with the sign of its weight in one row, so that every sum is as large as it can be.
TEST_P(Kernels, SmallProductOfActivationsThatAllAddUp) {
  const nyb_activations activations = takes_integers(GetParam()) ? NYB_ACTIVATIONS_INT8 : NYB_ACTIVATIONS_FLOAT;
  constexpr int64_t kRows = 9;
  const int64_t k = ragged_depth(GetParam());
  const Matrix matrix(GetParam(), kRows, k);
  std::vector<float> x = matrix.decode();
  for (float& value : x) value = value < 0 ? -1 : 1;
  const std::vector<float> want = matrix.multiply(x, activations);
  for (const int64_t m : {int64_t{1}, kRows}) {
    std::vector<float> got(m * kRows);
    for (const nyb_layout layout : layouts_of(matrix.desc)) {
      nybble::matmul(array(x.data(), {m, k}), matrix.tensor().to_layout(layout), array(got.data(), {m, kRows}),
                     {.activations = activations});
      EXPECT_TRUE(same_bits(got, std::span(want).first(m * kRows))) << "layout " << layout;
    }
  }
}

TEST_P(Kernels, SeveralPassesAndShares) {
  for (const int threads : {1, 4, 6}) {
    nybble::set_num_threads(threads);
    check_products(35, 256, {129, 530});
  }
}

// The weights start at the first byte that may be read, and then end at the last.
TEST_P(Kernels, NothingIsReadOutsideTheWeights) {
  const GuardedMemory guarded;
  const std::span readable = guarded.bytes();
  for (int64_t k = 0; (k += nybble::format_info(GetParam().format).block_size) <= 300;) {
    const Matrix matrix(GetParam(), 3, k);
    const std::vector<float> x = random_floats(k, 1);
    for (const auto memory : {readable.first(matrix.bytes.size()), readable.last(matrix.bytes.size())}) {
      std::memcpy(memory.data(), matrix.bytes.data(), memory.size());
      const nybble::Tensor rows = nybble::Tensor::wrap_const(matrix.desc, memory);
      std::vector<float> got(3);
      for (const nyb_activations activations : {NYB_ACTIVATIONS_FLOAT, NYB_ACTIVATIONS_INT8}) {
        if (activations == NYB_ACTIVATIONS_INT8 && !takes_integers(GetParam())) continue;
        nybble::matmul(array(x.data(), {k}), rows, array(got.data(), {3}), {.activations = activations});
        ASSERT_TRUE(same_bits(got, matrix.multiply(x, activations))) << "k = " << k;
      }
      got.resize(3 * k);
      nybble::dequantize(rows, array(got.data(), {3, k}));
      ASSERT_TRUE(same_bits(got, matrix.decode())) << "k = " << k;
      for (const nyb_layout layout : layouts_of(matrix.desc)) {
        ASSERT_EQ(Matrix(rows.to_layout(layout).to_layout(NYB_LAYOUT_ROWS)).bytes, matrix.bytes) << "k = " << k;
      }
    }
  }
}

TEST_P(Kernels, SmallDecodingPackingAndGathering) {
  for (const int64_t blocks : {1, 7, 8, 9, 17, 33}) {
    const int64_t k = blocks * block_size();
    const Matrix matrix(GetParam(), 24, k);
    const std::vector<float> want = matrix.decode();
    for (const nyb_layout layout : layouts_of(matrix.desc)) {
      const nybble::Tensor tensor = matrix.tensor().to_layout(layout);
      EXPECT_EQ(Matrix(tensor.to_layout(NYB_LAYOUT_ROWS)).bytes, matrix.bytes);
      std::vector<float> got(want.size());
      nybble::dequantize(tensor, array(got.data(), {24, k}));
      EXPECT_TRUE(same_bits(got, want));
      const int32_t last = 23;
      nybble::gather(tensor, array(&last, {1}), array(got.data(), {1, k}));
      EXPECT_TRUE(same_bits(std::span(got).first(k), std::span(want).last(k)));
    }
  }
}

std::vector<nyb_tensor_desc> kinds_where(bool (*keep)(const nyb_tensor_desc&)) {
  std::vector<nyb_tensor_desc> kinds = all_kinds();
  std::erase_if(kinds, std::not_fn(keep));
  return kinds;
}

bool is_quantized(const nyb_tensor_desc& kind) { return nybble::format_info(kind.format).family != NYB_FAMILY_PLAIN; }
bool is_exact(const nyb_tensor_desc& kind) { return kind.scale != 0 && takes_integers(kind); }
std::string test_name(const testing::TestParamInfo<nyb_tensor_desc>& test) { return name_of(test.param); }

INSTANTIATE_TEST_SUITE_P(Formats, Kernels, testing::ValuesIn(kinds_where(is_quantized)), test_name);

class QuantizingKernels : public Kernels {};

// For values within +-3. A format of four bits or more is never off by a sixteenth of that span if its levels are even.
// Uneven levels, or each bit less, may double that. Below 2.5 bits a level stands for so many values that it may leave
// out the largest.
float largest_miss(nyb_format format) {
  const nyb_format_info info = nybble::format_info(format);
  const double bits = info.family == NYB_FAMILY_BLOCKS ? 8.0 * info.block_bytes / info.block_size : 4;
  const bool uneven = format == NYB_MXFP4 || format == NYB_NVFP4 || format == NYB_IQ4_NL || format == NYB_IQ4_XS;
  if (bits < 2.5) return 2.5F;
  if (bits < 3.1) return 1.5F;
  return bits < 4 || uneven ? 0.75F : 0.375F;
}

TEST_P(QuantizingKernels, SmallRoundTripStaysNearTheValues) {
  const std::vector<float> values = random_floats(24 * block_size(), 2);
  const nyb_array input = array(values.data(), {24, block_size()});
  const Matrix matrix(quantized(input, GetParam()));
  EXPECT_THAT(matrix.decode(), testing::Pointwise(testing::FloatNear(largest_miss(GetParam().format)), values));
  for (const nyb_layout layout : layouts_of(matrix.desc)) {
    nybble::Tensor placed(matrix.tensor().to_layout(layout).desc());
    nybble::quantize(input, placed);
    EXPECT_EQ(Matrix(placed.to_layout(NYB_LAYOUT_ROWS)).bytes, matrix.bytes) << "layout " << layout;
  }
}

INSTANTIATE_TEST_SUITE_P(Formats, QuantizingKernels, testing::ValuesIn(kinds_where(is_quantized)), test_name);

class ExactKernels : public Kernels {
 protected:
  // With random codes, and then with every byte the same.
  static void check_exact(int64_t m, int64_t n, int64_t k) {
    for (const nyb_tensor_desc& kind : kinds_where(is_exact)) {
      Matrix x(kind, m, k);
      Matrix weights(GetParam(), n, k);
      for (const uint8_t next_fill : {0x00, 0x88, 0x80, 0xff, 0x00}) {
        const std::vector<int32_t> want = weights.multiply(x);
        for (const nyb_layout layout : layouts_of(weights.desc)) {
          std::vector<int32_t> got(m * n);
          nybble::matmul(x.tensor(), weights.tensor().to_layout(layout), array(got.data(), {m, n}));
          ASSERT_EQ(got, want) << name_of(kind) << ", layout " << layout;
        }
        std::ranges::fill(x.bytes, next_fill);
        std::ranges::fill(weights.bytes, next_fill);
      }
    }
  }
};

TEST_P(ExactKernels, SmallProducts) { check_exact(2, 9, 301); }

TEST_P(ExactKernels, EveryRowOfTheTable) {
  int picked = 0;
  for (const nyb_kernel_info& kernel : nybble::kernels()) {
    if (rows_that_pick(kernel, GetParam(), NYB_ACTIVATIONS_EXACT).empty()) continue;
    ++picked;
    for (const int beyond : {-1, 0, 1})
      check_exact(std::max(kernel.tile_rows + beyond, 1), kernel.tile_outputs + beyond, 40);
  }
  EXPECT_GT(picked, 0);
}

TEST_P(ExactKernels, EdgesOfTilesAndChunks) {
  for (const int64_t k : {1, 8, 127, 129, 256, 523}) check_exact(k % 7 + 7, 67, k);
}

INSTANTIATE_TEST_SUITE_P(Formats, ExactKernels, testing::ValuesIn(kinds_where(is_exact)), test_name);

}  // namespace
