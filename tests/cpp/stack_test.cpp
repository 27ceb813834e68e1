// A task of the caller's threads keeps within the stack that nybble.h promises.
#include <numeric>

#include "reference.hpp"
#include "system_calls.hpp"

namespace {

using nybble::array;
using namespace reference;

constexpr int64_t kPromisedBytes = 96 << 10;

// Runs each task on a new thread, and sees how much of that thread's stack it wrote to.
class PaintedStack {
 public:
  nyb_threads threads() { return {sizeof(nyb_threads), 2, run_all, this, nullptr}; }
  // It is 0 if no task ran.
  int64_t deepest() const { return deepest_; }

 private:
  static void run_all(void* context, int32_t tasks, nyb_task task, void* task_context) {
    for (int32_t i = 0; i < tasks; ++i) static_cast<PaintedStack*>(context)->run(task, task_context, i);
  }

  void run(nyb_task task, void* context, int32_t index) {
    struct Call {
      nyb_task task;
      void* context;
      int32_t index;
    } call{task, context, index};
    const auto start = [](void* argument) {
      const Call& own = *static_cast<Call*>(argument);
      own.task(own.context, own.index);
    };
    deepest_ = std::max(deepest_, stack_bytes_of(start, &call));
  }

  int64_t deepest_ = 0;
};

TEST(Stack, QuantizingKeepsThePromise) {
#ifdef NYB_SANITIZED
  GTEST_SKIP() << "a sanitizer makes the frames larger";
#endif
  constexpr int64_t kN = 256;
  constexpr int64_t kK = 256;
  const std::vector<float> values = random_floats(kN * kK, 1);
  std::vector<float> identity(kK * kK);
  for (int64_t i = 0; i < kK; ++i) identity[i * kK + i] = 1;
  std::vector<int64_t> columns(kK);
  std::iota(columns.begin(), columns.end(), 0);
  const nyb_array feedback = array(identity.data(), {kK, kK});
  const nyb_array order = array(columns.data(), {kK});
  // These have the largest blocks and the most scratch of their kinds.
  for (const nyb_format format : {NYB_Q4_K, NYB_Q6_K, NYB_TQ1_0, NYB_IQ2_XS, NYB_IQ3_S}) {
    for (const bool feeds_back : {false, true}) {
      PaintedStack stack;
      const nyb_threads threads = stack.threads();
      const nyb_quantize_options options{sizeof(options),
                                         NYB_METHOD_BEST,
                                         0,
                                         nullptr,
                                         feeds_back ? &feedback : nullptr,
                                         feeds_back ? &order : nullptr,
                                         {},
                                         {}};
      nybble::Tensor target(nybble::describe(format, {kN, kK}, feeds_back ? NYB_LAYOUT_ROWS : NYB_LAYOUT_PACKED));
      nybble::quantize(array(values.data(), {kN, kK}), target, &options, &threads);
      EXPECT_THAT(stack.deepest(), testing::AllOf(testing::Gt(0), testing::Le(kPromisedBytes)))
          << nybble::format_info(format).name;
    }
  }
}

// The kernels for many rows unpack weights onto the stack. The name lets this run on the model of AMX too.
TEST(Stack, ProductsKeepThePromiseOnAnyMatrixUnit) {
#ifdef NYB_SANITIZED
  GTEST_SKIP() << "a sanitizer makes the frames larger";
#endif
  constexpr int64_t kM = 64;
  constexpr int64_t kN = 128;
  constexpr int64_t kK = 256;
  const std::vector<float> x = with_outliers(kM, kK);
  std::vector<float> out(kM * kN);
  for (const nyb_format format : {NYB_Q4_1, NYB_Q4_K, NYB_Q6_K, NYB_TQ1_0, NYB_IQ2_XS}) {
    const Matrix matrix(format, kN, kK);
    for (const nyb_layout layout : {NYB_LAYOUT_ROWS, NYB_LAYOUT_PACKED}) {
      PaintedStack stack;
      const nyb_threads threads = stack.threads();
      nybble::matmul(array(x.data(), {kM, kK}), matrix.tensor().to_layout(layout), array(out.data(), {kM, kN}),
                     {.threads = &threads});
      EXPECT_THAT(stack.deepest(), testing::AllOf(testing::Gt(0), testing::Le(kPromisedBytes)))
          << nybble::format_info(format).name;
    }
  }
}

}  // namespace
