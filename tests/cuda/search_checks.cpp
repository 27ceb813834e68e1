// The search and error feedback run on the GPU, and give the CPU's bytes and errors.
#include <cmath>
#include <numeric>

#include "../devices/harness.hpp"
#include "nybble/cuda.cuh"

namespace checks {
namespace {

// The operands of a search. The arrays that it does not use are left empty.
struct Search {
  nyb_format format;
  Values values;
  nyb_method method = NYB_METHOD_BEST;
  Values importance{NYB_F32, {0}};
  Values factor{NYB_F32, {0}};
  Values order{NYB_I64, {0}};
  int32_t (*should_stop)(void*) = nullptr;

  Bytes on_cpu() const { return run({values.array(), importance.array(), factor.array(), order.array()}); }

  Bytes on_device(nyb_layout layout = NYB_LAYOUT_ROWS) const {
    const OnDevice all[] = {OnDevice(values), OnDevice(importance), OnDevice(factor), OnDevice(order)};
    return run({all[0].array(), all[1].array(), all[2].array(), all[3].array()}, layout);
  }

  Bytes run(const std::array<nyb_array, 4>& arrays, nyb_layout layout = NYB_LAYOUT_ROWS) const {
    const auto used = [&](int index) { return arrays[index].shape[0] > 0 ? &arrays[index] : nullptr; };
    const nyb_quantize_options options{sizeof(options), method, 0, used(1), used(2), used(3), should_stop, nullptr};
    nyb_tensor_desc desc = nybble::describe(format, {values.shape}, layout);
    desc.device = arrays[0].device;
    nybble::Tensor target(desc);
    nybble::quantize(arrays[0], target, &options);
    return bytes_of(target);
  }

  void expect_the_cpus_error() const {
    try {
      on_cpu();
    } catch (const nybble::Error& error) {
      return expect_error(NYB_ERROR_VALUE, error.what(), [&] { on_device(); });
    }
    expect(false, "the CPU finds nothing wrong");
  }
};

// The first rows are hard to quantize: zeros, one value, and values whose scales are subnormal or vanish.
Values weights(const Shape& shape, nyb_format type = NYB_F32) {
  std::vector<float> floats = Values::normal(shape).floats();
  const int64_t k = shape.back();
  for (int64_t i = 0; i < std::min<int64_t>(4 * k, std::ssize(floats) - k); ++i)
    floats[i] = i < k ? 0 : i < 2 * k ? -1.5F : floats[i] * (i < 3 * k ? 1e-5F : 1e-40F);
  return Values::of(floats, shape, type);
}

// The order is backwards, and what lies above the factor's diagonal would spoil any sum.
Search feedback(nyb_format format, int64_t rows, int64_t k) {
  std::vector<float> factor = Values::normal({k, k}, NYB_F32, 3).floats();
  for (int64_t i = 0; i < k * k; ++i)
    factor[i] = i % k > i / k ? NAN : i % k == i / k ? 1 + std::abs(factor[i]) : factor[i] / 16;
  std::vector<int64_t> order(k);
  std::iota(order.rbegin(), order.rend(), 0);
  return {.format = format,
          .values = weights({rows, k}),
          .factor = Values::of(factor, {k, k}),
          .order = Values::of_integers(order, {k}, rows % 2 == 0 ? NYB_I32 : NYB_I64)};
}

void search(nyb_format format) {
  const int64_t k = depth_for(kind_of(format), 96);
  const int64_t rows = kTested.emulated ? 3 : 150;
  Search job{format, weights({2, rows, k}, NYB_BF16)};
  expect(job.on_device(NYB_LAYOUT_PACKED) == job.on_cpu(), "the bytes differ with no importance");
  // With the method fast, a block of no importance is not searched.
  std::vector<float> importance = Values::normal({2, k}).floats();
  for (int64_t i = 0; i < 2 * k; ++i) importance[i] = i < k ? 0 : std::abs(importance[i]);
  job.values = Values::normal({2, rows - 1, k});
  job.importance = Values::of(importance, {2, k});
  job.method = NYB_METHOD_FAST;
  expect(job.on_device() == job.on_cpu(), "the bytes differ with an importance for each matrix");
}

void feed(nyb_format format) {
  const Search job =
      feedback(format, kTested.emulated ? 11 : 300, depth_for(kind_of(format), kTested.emulated ? 301 : 1100));
  expect(job.on_device() == job.on_cpu(), "the bytes differ");
}

const bool added = add("", [] {
  for (const nyb_tensor_desc& kind : reference::all_kinds()) {
    const nyb_format_info info = nybble::format_info(kind.format);
    const bool blocks = info.family == NYB_FAMILY_BLOCKS;
    if (blocks) add(text("searches/best/", info.name), [kind] { search(kind.format); });
    if (blocks || kind.format == NYB_F8_E4M3) add(text("searches/feedback/", info.name), [kind] { feed(kind.format); });
  }
});

// These have more rows than a warp of the carry takes, and than the workspace holds.
CHECK_CASE(searches, many_rows) {
  for (const Search& job : {feedback(NYB_F8_E4M3, 134, 523), feedback(NYB_F8_E4M3, (32 << 10) + 5, 3)})
    expect(job.on_device() == job.on_cpu(), "the bytes differ with ", job.values.shape[0], " rows");
}

CHECK_CASE(searches, a_factor_and_an_order_on_the_cpu) {
  const Search job = feedback(NYB_Q4_0, 5, 64);
  expect(job.run({OnDevice(job.values).array(), job.importance.array(), job.factor.array(), job.order.array()}) ==
             job.on_cpu(),
         "the bytes differ");
  expect_error(NYB_ERROR_VALUE, "the feedback is on cuda:0, but this operation runs on cpu", [&] {
    job.run({job.values.array(), job.importance.array(), OnDevice(job.factor).array(), job.order.array()});
  });
}

CHECK_CASE(searches, bad_data) {
  const auto with = [](const Values& values, int64_t position, float value) {
    std::vector<float> floats = values.floats();
    floats[position] = value;
    return Values::of(floats, values.shape);
  };
  for (const nyb_format format : {NYB_Q4_0, NYB_NVFP4, NYB_F8_E4M3}) {
    for (const float bad : {NAN, -INFINITY, 1e9F}) {
      Search job = feedback(format, 5, 64);
      job.values = with(job.values, 4 * 64 + 37, bad);
      job.expect_the_cpus_error();
      if (format != NYB_F8_E4M3) Search{format, job.values}.expect_the_cpus_error();
    }
  }
  for (const auto& [column, bad] : {std::pair{0, NAN}, {62, INFINITY}, {63, 0.0F}, {63, -1.0F}, {63, 1e-40F}}) {
    Search job = feedback(NYB_Q4_0, 5, 64);
    job.factor = with(job.factor, 63 * 64 + column, bad);
    job.expect_the_cpus_error();
  }
}

CHECK_CASE(searches, stopping) {
  static int questions_left = 0;
  Search job = feedback(NYB_F8_E4M3, 5, 600);
  job.should_stop = [](void* /*context*/) -> int32_t { return questions_left-- == 0 ? 1 : 0; };
  for (const int first_yes : {0, 2}) {
    questions_left = first_yes;
    expect_error(NYB_ERROR_STOPPED, "should_stop", [&] { job.on_device(); });
  }
}

#ifdef NYBBLE_EMULATED_CUDA
// The bytes alone would not tell whether the CPU did the work. It would if a kernel reported sound data.
CHECK_CASE(searches, the_kernels_do_the_work) {
  for (const nyb_tensor_desc& kind : reference::all_kinds()) {
    if (nybble::format_info(kind.format).family != NYB_FAMILY_BLOCKS) continue;
    int launches = 0;
    emulation::watch_launches([&](const void* /*kernel*/, void* /*stream*/) { return ++launches <= 2; });
    const Search job = feedback(kind.format, 1, depth_for(kind, 1));
    job.on_device();
    const int for_feedback = launches;
    Search{kind.format, job.values}.on_device();
    emulation::watch_launches(nullptr);
    expect(for_feedback == 5 && launches > 5, nybble::format_info(kind.format).name, " took ", for_feedback,
           " launches for feedback, and ", launches, " in all");
  }
}
#endif

}  // namespace
}  // namespace checks
