// The unary operations, against the CPU.
#include <cmath>
#include <thread>

#include "harness.hpp"

namespace checks {
namespace {

// Below, at and above a block of 32 bytes and a tile, and enough for three tiles on every core.
const std::vector<Dims> shapes{{}, {0}, {1}, {7}, {16}, {33}, {3, 21}, {4095}, {4097}};
constexpr int64_t kLong = 100 * 4096 + 5;

std::vector<float> with_special_values(int64_t count) {
  std::vector<float> values = normal(count);
  const std::vector<float> special{0.0F,  -0.0F, INFINITY, -INFINITY, NAN,    1,
                                   65504, 65519, 65520,    1e-6F,     -1e-6F, 3.4e38F};
  for (size_t i = 0; i < special.size() && 2 * i + 1 < values.size(); ++i) values[2 * i + 1] = special[i];
  return values;
}

// Only the logarithm is not a correctly rounded operation on both sides. It may differ by two units in f32, and so by
// one in a narrower type.
double tolerance(nyb_unary_op op, nyb_format type) {
  return op != NYB_LOG ? 0 : type == NYB_F32 ? 0x1p-22 : type == NYB_F16 ? 0x1p-10 : 0x1p-7;
}

void maps_as_the_cpu(nyb_unary_op op, const Twin& x, const Twin& out) {
  nybble::unary(op, x.cpu(), out.cpu());
  nybble::unary(op, x.device(), out.device());
  expect_close(out.device_values(), out.cpu_values(), tolerance(op, out.cpu().type));
}

Twin input(nyb_format type, const Dims& shape, Order order) {
  if (type != NYB_BOOL && type != NYB_I32) return {type, shape, with_special_values(count_of(shape)), order};
  std::vector<int32_t> words(count_of(shape));
  for (size_t i = 0; i < words.size(); ++i) words[i] = static_cast<int32_t>(i * 2654435761U & 0xff01ff80U);
  return Twin::of(type, shape, words, order);
}

void maps(nyb_unary_op op, nyb_format type) {
  for (const Dims& shape : shapes) maps_as_the_cpu(op, input(type, shape, Order::kDense), Twin(type, shape));
  const Dims shape{2, 3, 71};
  for (const Order order : kOutputOrders) {
    maps_as_the_cpu(op, input(type, shape, order), Twin(type, shape));
    maps_as_the_cpu(op, input(type, shape, Order::kOneRowRepeated), Twin(type, shape, order));
    const Twin in_place = input(type, shape, order);
    maps_as_the_cpu(op, in_place, in_place);
  }
  if (type == NYB_BOOL || type == NYB_I32) return;
  for (const nyb_format out : {NYB_F32, NYB_F16, NYB_BF16})
    maps_as_the_cpu(op, input(type, shape, Order::kDense), Twin(out, shape));
}

// Long rows are cut, so that a core's buffers are used again.
void maps_many_tiles() {
  const Twin in_place = input(NYB_F16, {kLong}, Order::kDense);
  maps_as_the_cpu(NYB_RSQRT, in_place, in_place);
  maps_as_the_cpu(NYB_LOGICAL_NOT, input(NYB_BOOL, {kLong}, Order::kDense), Twin(NYB_BOOL, {kLong}));
  const Dims shape{50, 4100};
  maps_as_the_cpu(NYB_RELU, input(NYB_F32, shape, Order::kDense), Twin(NYB_F32, shape, Order::kReversed));
}

void maps_from_threads() {
  std::vector<std::string> errors(4);
  std::vector<std::thread> threads;
  threads.reserve(errors.size());
  for (std::string& error : errors) {
    threads.emplace_back([&error] {
      error = error_of([] { maps_as_the_cpu(NYB_SQRT, input(NYB_F32, {9000}, Order::kDense), Twin(NYB_F32, {9000})); });
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const std::string& error : errors) expect_that(error.empty(), "no error, not " + error);
}

[[maybe_unused]] const bool registered = [] {
  for (nyb_unary_op op = NYB_SQRT; op <= NYB_RELU; ++op) {
    for (const nyb_format type : {NYB_F32, NYB_F16, NYB_BF16})
      add("unary/operation " + std::to_string(op) + " on " + name_of(type), [=] { maps(op, type); });
  }
  add("unary/relu of integers", [] { maps(NYB_RELU, NYB_I32); });
  add("unary/not", [] { maps(NYB_LOGICAL_NOT, NYB_BOOL); });
  add("unary/many tiles", maps_many_tiles);
  add("unary/from threads", maps_from_threads);
  return true;
}();

}  // namespace
}  // namespace checks
