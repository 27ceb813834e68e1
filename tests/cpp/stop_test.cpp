// Quantizing ends soon after its should_stop says so.
#include <atomic>
#include <numeric>

#include "reference.hpp"

namespace {

using nybble::array;

constexpr int64_t kN = 512;
constexpr int64_t kK = 256;

struct Answers {
  static int32_t next(void* answers) {
    auto& self = *static_cast<Answers*>(answers);
    return self.asked++ == self.first_yes ? 1 : 0;
  }

  int first_yes;
  std::atomic<int> asked = 0;
};

void check_stopping(const nyb_tensor_desc& desc, const nyb_array* feedback = nullptr,
                    const nyb_array* order = nullptr) {
  nybble::set_num_threads(1);  // so that the count of questions is exact
  const std::vector<float> values = reference::random_floats(kN * kK, 1);
  const auto quantized = [&](Answers* answers) {
    const nyb_quantize_options options{
        sizeof(options), NYB_METHOD_BEST, 0, nullptr, feedback, order, answers != nullptr ? Answers::next : nullptr,
        answers};
    nybble::Tensor target(desc);
    nybble::quantize(array(values.data(), {kN, kK}), target, &options);
    return reference::Matrix(target.to_layout(NYB_LAYOUT_ROWS)).bytes;
  };
  Answers never{-1};
  EXPECT_EQ(quantized(&never), quantized(nullptr));
  ASSERT_GE(never.asked, 8);
  for (const int first_yes : {0, never.asked - 1}) {
    Answers answers{first_yes};
    EXPECT_THAT([&] { quantized(&answers); }, reference::fails(NYB_ERROR_STOPPED, "should_stop"));
    EXPECT_EQ(answers.asked, first_yes + 1);
  }

  const std::vector<uint8_t> alone = quantized(nullptr);
  nybble::set_num_threads(4);
  Answers midway{never.asked / 2};
  EXPECT_EQ(quantized(&never), alone);
  EXPECT_THAT([&] { quantized(&midway); }, reference::fails(NYB_ERROR_STOPPED, "should_stop"));
}

TEST(Stopping, EveryKindOfSearch) {
  check_stopping(nybble::describe(NYB_Q4_0, {kN, kK}));
  check_stopping(nybble::describe(NYB_Q4_0, {kN, kK}, NYB_LAYOUT_PACKED));
  check_stopping(nybble::describe(NYB_INT4, {kN, kK}));

  std::vector<float> identity(kK * kK);
  for (int64_t i = 0; i < kK; ++i) identity[i * kK + i] = 1;
  std::vector<int32_t> columns(kK);
  std::iota(columns.begin(), columns.end(), 0);
  const nyb_array feedback = array(identity.data(), {kK, kK});
  const nyb_array order = array(columns.data(), {kK});
  check_stopping(nybble::describe(NYB_Q4_0, {kN, kK}), &feedback, &order);
}

}  // namespace
