// Quantizing, dequantizing and copying, against the CPU's bytes and bits.
#include <cmath>
#include <cstring>

#include "../cpp/kinds.hpp"
#include "harness.hpp"

namespace checks {
namespace {

void quantizes_as_the_cpu(nyb_format type, const Dims& shape, const std::vector<float>& values,
                          Order order = Order::kDense) {
  const Twin input(type, shape, values, order);
  nybble::Tensor expected = planar(shape, NYB_CPU);
  nybble::Tensor got = planar(shape, NYB_ASCEND);
  nybble::quantize(input.cpu(), expected);
  nybble::quantize(input.device(), got);
  expect_same_bytes(got, expected);
}

void quantizes_shapes(nyb_format type) {
  for (const Dims& shape : {Dims{32}, {3, 96}, {67, 288}, {4, 4, 4, 256}, {3, 4096 + 32}, {131, 2048}, {0, 32}, {2, 0}})
    quantizes_as_the_cpu(type, shape, normal(count_of(shape)));
}

void quantizes_strides(nyb_format type) {
  for (const Order order :
       {Order::kEveryOtherRow, Order::kColumnSlice, Order::kTransposed, Order::kReversed, Order::kOneRowRepeated}) {
    for (const Dims& shape : {Dims{2, 3, 5, 64}, {45, 4096 + 64}, {300, 32}}) {
      if (shape[0] != 45 || order != Order::kReversed)
        quantizes_as_the_cpu(type, shape, normal(count_of(shape)), order);
    }
  }
}

// Every pair of places for -m and +m, and values at the edges between codes.
void breaks_ties(nyb_format type) {
  std::vector<float> values = normal(32 * 32 * 32);
  for (size_t i = 0; i < values.size(); ++i) values[i] = i % 3 == 0 ? std::round(values[i] * 2) / 2 : values[i];
  for (int block = 0; block < 32 * 32; ++block) {
    values[32 * block + block / 32] = -8;
    values[32 * block + block % 32] = 8;
  }
  quantizes_as_the_cpu(type, {32, 1024}, values);
}

// From subnormal peaks, whose scales have no inverse, to the largest that fits; then blocks of either zero.
void quantizes_extremes() {
  std::vector<float> values;
  for (int exponent = -149; exponent < 17; ++exponent) {
    for (const float value : normal(32, 200 + exponent)) values.push_back(std::ldexp(value, exponent));
  }
  for (const float value : {0.0F, -0.0F, 524159.97F, -524159.97F}) values.insert(values.end(), 32, value);
  quantizes_as_the_cpu(NYB_F32, {std::ssize(values)}, values);
}

void gives_known_bytes() {
  std::vector<float> values(32);
  values[0] = -8, values[1] = 8, values[2] = 0.5F, values[3] = -0.5F, values[16] = 3;
  nybble::Tensor got = planar({32}, NYB_ASCEND);
  nybble::quantize(nybble::array(values.data(), {32}), got);
  constexpr uint8_t kBytes[18] = {0x78, 0x01, 0, 0, 0, 0, 0, 0, 0x03, 0, 0, 0, 0, 0, 0, 0, 0x00, 0x3c};
  expect_that(std::memcmp(got.to(NYB_CPU, NYB_LAYOUT_PLANAR).bytes().data(), kBytes, 18) == 0,
              "ggml's codes and scale");
}

void refuses_weights() {
  for (const float bad : {NAN, INFINITY, -INFINITY, 524160.0F, -1e30F}) {
    std::vector<float> values = normal(5 * 7 * 512);
    values[(3 * 7 + 2) * 512 + 77] = bad;
    values.back() = bad;
    const Twin input(NYB_F32, {5, 7, 512}, values, Order::kEveryOtherRow);
    nybble::Tensor on_cpu = planar({5, 7, 512}, NYB_CPU);
    nybble::Tensor got = planar({5, 7, 512}, NYB_ASCEND);
    const std::string words = error_of([&] { nybble::quantize(input.cpu(), on_cpu); });
    expect_that(words.find("3, 2, 77") != std::string::npos, "the CPU to name the index");
    expect_error(NYB_ERROR_VALUE, words, [&] { nybble::quantize(input.device(), got); });
    on_cpu.copy_from(got);
    std::vector<float> decoded(values.size());
    nybble::dequantize(on_cpu, nybble::array(decoded.data(), NYB_F32, {5, 7, 512}));
    expect_that(std::isnan(decoded[(3 * 7 + 2) * 512 + 64]) && std::isfinite(decoded[(3 * 7 + 2) * 512 + 63]),
                "a scale of NaN in that block alone");
  }
}

void keeps_the_first_fault() {
  std::vector<float> values = normal(4 * 4096);
  values[3 * 4096] = INFINITY;
  const Twin first(NYB_F16, {4, 4096}, values);
  values[1] = INFINITY;
  const Twin second(NYB_F16, {4, 4096}, values);
  nybble::Tensor got = planar({4, 4096}, NYB_ASCEND);
  nybble::quantize(first.device(), got);
  expect_error(NYB_ERROR_VALUE, "3, 0", [&] { nybble::quantize(second.device(), got); });
}

// Two rows that are more than 2^32 bytes apart, into a tensor at an odd address.
void reaches_far() {
  constexpr int64_t kApart = (int64_t{1} << 32) + 128;
  const std::vector<float> values = normal(64);
  const nybble::Buffer far(NYB_ASCEND, kApart + 128);
  for (const int row : {0, 1}) {
    nybble::transfer(nybble::array(&values[32 * row], {32}),
                     nybble::array(&far.bytes()[row * kApart], NYB_F32, {32}, NYB_ASCEND));
  }
  nyb_array input = nybble::array(far.bytes().data(), NYB_F32, {2, 32}, NYB_ASCEND);
  input.strides_bytes[0] = kApart;
  const nybble::Buffer memory(NYB_ASCEND, 37);
  nybble::Tensor got = nybble::Tensor::wrap(planar({2, 32}, NYB_ASCEND).desc(), memory.bytes().subspan(1));
  nybble::Tensor expected = planar({2, 32}, NYB_CPU);
  nybble::quantize(input, got);
  nybble::quantize(nybble::array(values.data(), {2, 32}), expected);
  expect_same_bytes(got, expected);
}

void dequantizes_as_the_cpu(const nybble::Tensor& tensor, const Dims& shape, nyb_format type, Order order) {
  const Twin out(type, shape, order);
  const nybble::Tensor placed = to_device(tensor);
  nybble::dequantize(tensor, out.cpu());
  nybble::dequantize(placed, out.device());
  expect_close(out.device_values(), out.cpu_values());
}

void dequantizes(const nyb_tensor_desc& kind) {
  const int64_t block = nybble::format_info(kind.format).block_size;
  for (const Dims& shape : {Dims{block}, {2, 19, reference::ragged_depth(kind)}, {2, 2 * 4096 + 3 * block}}) {
    const std::vector<float> values = normal(count_of(shape));
    const nybble::Tensor tensor = reference::quantized(nybble::array(values.data(), shape), kind);
    for (const nyb_format type : {NYB_F32, NYB_F16, NYB_BF16})
      dequantizes_as_the_cpu(tensor, shape, type, Order::kDense);
    if (shape.size() != 3) continue;
    for (const Order order : kOutputOrders) dequantizes_as_the_cpu(tensor, shape, NYB_F16, order);
  }
}

// Groups of one fill the table's buffer, and a group of 5000 spans tiles.
void dequantizes_any_groups() {
  for (const int64_t group_size : {1, 2, 512, 5000}) {
    nyb_tensor_desc kind = nybble::describe(NYB_INT4, {});
    kind.group_size = group_size;
    kind.asymmetric = 1;
    for (const Dims& shape : {Dims{2, 9001}, {130, 64}}) {
      const std::vector<float> values = normal(count_of(shape));
      dequantizes_as_the_cpu(reference::quantized(nybble::array(values.data(), shape), kind), shape, NYB_F32,
                             Order::kDense);
    }
  }
}

// Whatever has no kernel is quantized by the CPU, and any kind can be kept and copied.
void quantizes_and_copies(const nyb_tensor_desc& kind) {
  const Dims shape{3, reference::ragged_depth(kind)};
  const Twin input(NYB_F32, shape, normal(count_of(shape)), Order::kColumnSlice);
  const nybble::Tensor expected = reference::quantized(input.cpu(), kind);
  nyb_tensor_desc desc = expected.desc();
  desc.device = NYB_ASCEND;
  nybble::Tensor got(desc);
  nybble::quantize(input.device(), got);
  expect_same_bytes(got.to_layout(NYB_LAYOUT_ROWS), expected);
  expect_same_bytes(to_device(got), expected);
  if (is_supported(kind) && kind.format != NYB_Q4_0) return;
  expect_error(NYB_ERROR_VALUE, "Ascend takes q4_0 in the planar layout",
               [&] { nybble::dequantize(got, input.device()); });
}

void copies_strided_floats() {
  const Twin input(NYB_F16, {3, 5, 37}, normal(3 * 5 * 37), Order::kTransposed);
  expect_same_bytes(nybble::Tensor::wrap(input.device()).to_layout(NYB_LAYOUT_ROWS),
                    nybble::Tensor::wrap(input.cpu()).to_layout(NYB_LAYOUT_ROWS));
}

void refuses_the_rest() {
  const nybble::Tensor table = planar({4, 32}, NYB_ASCEND);
  expect_error(NYB_ERROR_VALUE, "Ascend has no gather", [&] { nybble::Plan::gather(table.desc(), 1); });
  expect_error(NYB_ERROR_VALUE, "it has rows, planar", [&] { table.to_layout(NYB_LAYOUT_PACKED); });
  expect_error(NYB_ERROR_MEMORY, "cannot allocate", [] { nybble::Buffer(NYB_ASCEND, size_t{1} << 50); });
}

[[maybe_unused]] const bool registered = [] {
  for (const nyb_format type : {NYB_F32, NYB_F16, NYB_BF16}) {
    add("tensors/shapes of " + name_of(type), [=] { quantizes_shapes(type); });
    add("tensors/strides of " + name_of(type), [=] { quantizes_strides(type); });
    add("tensors/ties in " + name_of(type), [=] { breaks_ties(type); });
  }
  for (const nyb_tensor_desc& kind : reference::all_kinds()) {
    add("tensors/quantize and copy " + reference::name_of(kind), [=] { quantizes_and_copies(kind); });
    if (is_supported(kind)) add("tensors/dequantize " + reference::name_of(kind), [=] { dequantizes(kind); });
  }
  add("tensors/extremes", quantizes_extremes);
  add("tensors/known bytes", gives_known_bytes);
  add("tensors/bad weights", refuses_weights);
  add("tensors/first fault", keeps_the_first_fault);
  add("tensors/far apart", reaches_far);
  add("tensors/any groups", dequantizes_any_groups);
  add("tensors/strided floats", copies_strided_floats);
  add("tensors/refusals", refuses_the_rest);
  return true;
}();

}  // namespace
}  // namespace checks
