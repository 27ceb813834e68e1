#include <cmath>

#include "backends/cpu/ops/search.hpp"
#include "formats/affine/bounds.hpp"
#include "formats/array_io.hpp"
#include "formats/registry.hpp"
#include "ops/operations.hpp"
#include "ops/staging.hpp"
#include "ops/transfer.hpp"

namespace nyb {
namespace {

struct Culprit {
  float value = 0;
  int64_t position = 0;
  std::string words;
};

// Finds the value to blame in an error message: the first that is not finite, or else the largest.
Culprit worst_of(const Array& anywhere, Range positions) {
  const ArrayOnCpu copy(anywhere, Threads());
  const Array& values = copy.get();
  float worst = 0;
  int64_t position = positions.begin;
  RunOfFloats buffer;
  positions.for_each_piece(kCodecRun, [&](Range run) {
    const float* floats = read_floats(values, run, buffer.data());
    for (int64_t i = 0; i < run.size() && std::isfinite(worst); ++i) {
      if (std::abs(floats[i]) <= std::abs(worst)) continue;
      worst = floats[i];
      position = run.begin + i;
    }
  });
  return {worst, position, join("the value at index ", values.shape().index_of(position), " is ", worst)};
}

float narrowed_scale(double scale) { return scale == 0 ? 1 : scale_reaching(scale); }

// Gives false, with nothing done, if the target is not on an accelerator that can quantize to it.
bool quantize_on_accelerator(const Array& values, const Tensor& target, const Threads& threads) {
  const Accelerator* device = accelerator_of(target.device());
  if (device == nullptr || !device->computes_on(*target.desc().format)) return false;
  const bool direct = device->quantizes_into(target.desc());
  if (!direct && !device->quantizes_into(described_as(target.desc(), NYB_LAYOUT_ROWS, target.device()))) return false;
  Staging staging(target.device(), threads);
  const Tensor first = direct ? target : room_in_layout(target, NYB_LAYOUT_ROWS, threads);
  const Array input = staging.input(values);
  if (target.desc().bytes > 0) device->quantize(input, first, threads.stream());
  if (!direct) copy_anywhere(first, target, threads);
  staging.finish();
  return true;
}

// Gives a copy on the staging's device.
template <class Number>
std::span<const Number> staged(Staging& staging, std::vector<Number> numbers) {
  const Array placed = staging.input(Array("a copy", std::as_writable_bytes(std::span(numbers))));
  return {reinterpret_cast<const Number*>(placed.at(0)), numbers.size()};
}

// Gives false if the target is not on an accelerator that has this search. It does so too if that meets bad data, so
// that the CPU words the error.
bool search_on_accelerator(const Array& values, const Tensor& target, const QuantizeOptions& options,
                           const Threads& threads) {
  const TensorDesc& desc = target.desc();
  const Accelerator* device = accelerator_of(desc.device);
  if (device == nullptr || !device->searches(*desc.format) || desc.bytes == 0) return false;
  if (!options.feedback && !desc.format->is_quantized()) return false;
  Staging staging(desc.device, threads);
  const Tensor rows = room_in_layout(target, NYB_LAYOUT_ROWS, threads);
  const Array input = staging.input(values);
  SearchJob job{input, rows, options.stop};
  if (options.feedback && options.order) {
    factor_in_place(*options.feedback, desc);
    job.order = staged(staging, checked_order(*options.order, desc, threads)).data();
    job.factor = factor_in_place(staging.input(*options.feedback), desc);
  } else {
    job.importance = staged(staging, checked_importance(options.importance, desc, threads));
    job.always = options.method == NYB_METHOD_BEST;
  }
  if (!options.stop.requested() && !device->search(job, threads.stream())) return false;
  options.stop.raise_if_stopped();
  if (desc.layout != NYB_LAYOUT_ROWS) copy_anywhere(rows, target, threads);
  staging.finish();
  return true;
}

}  // namespace

Scaling choose_scaling(const Array& values, const Format& format, Scaling given, int which, const Threads& threads) {
  if (format.family != NYB_FAMILY_PER_TENSOR) fail(format.name, " has no scale for the whole tensor to choose");
  if ((which & ~(NYB_CHOOSE_SCALE | NYB_CHOOSE_ZERO_POINT)) != 0)
    fail("unknown choice ", which, "; it is scale (1), zero point (2) or both");
  values.require_floats();
  const bool choose_scale = (which & NYB_CHOOSE_SCALE) != 0;
  const bool choose_zero = (which & NYB_CHOOSE_ZERO_POINT) != 0;
  if (choose_scale) given.scale = 1;
  if (choose_zero) given.zero_point = 0;
  describe_tensor(format, NYB_LAYOUT_ROWS, values.shape(), given);
  if (!choose_scale && (!choose_zero || format.is_signed)) return given;

  const Accelerator* device = accelerator_of(values.device());
  const auto found = device ? device->range_of(values, threads.stream()) : std::nullopt;
  const KeyRange keys = found ? *found : cpu::range_of(ArrayOnCpu(values, threads).get(), threads);
  const auto [low, high] =
      Bounds::of({std::min(keys.low, Bounds::kKeyOfZero), std::max(keys.high, Bounds::kKeyOfZero)});
  if (!std::isfinite(low) || !std::isfinite(high)) {
    fail(worst_of(values, {0, values.shape().elements()}).words, ", so the values have no range; give a scale",
         format.is_signed ? "" : " and a zero point");
  }
  const DefaultFloatMode mode;
  const double top = format.code_bits == 32 ? 0x1p31 - 128 : (1 << (format.code_bits - int{format.is_signed})) - 1;
  if (format.is_signed) {
    given.scale = narrowed_scale(std::max(high, -low) / top);
  } else if (choose_zero) {
    if (choose_scale) given.scale = narrowed_scale((double{high} - low) / top);
    given.zero_point = static_cast<int>(std::min(std::round(-double{low} / given.scale), top));
  } else {
    const double zero = given.zero_point;  // a sign that has no codes saturates at any scale, so it is left out
    given.scale = narrowed_scale(std::max(zero < top ? high / (top - zero) : 0, zero > 0 ? -low / zero : 0));
  }
  if (choose_scale && std::isinf(std::round(std::max(high, -low) / given.scale) * given.scale)) {
    fail(worst_of(values, {0, values.shape().elements()}).words, ", whose nearest code would decode to infinity");
  }
  return given;
}

void quantize(const Array& values, const Tensor& target, const QuantizeOptions& options, const Threads& threads) {
  const TensorDesc& desc = target.desc();
  require_decodable(*desc.format);
  const bool searches = needs_search(options, desc);
  values.require_floats();
  values.require_shape(desc.shape);
  target.require_writable_beside(values);
  if (values.device() != NYB_CPU) values.require_on(target.device());
  if (options.feedback && options.feedback->device() != NYB_CPU) options.feedback->require_on(target.device());
  if (searches ? search_on_accelerator(values, target, options, threads)
               : quantize_on_accelerator(values, target, threads))
    return;

  std::optional<ArrayOnCpu> feedback;
  if (options.feedback) feedback.emplace(*options.feedback, threads);
  const float* factor = feedback ? checked_factor(feedback->get(), desc, threads) : nullptr;
  const auto order = options.order ? checked_order(*options.order, desc, threads) : std::vector<int64_t>();
  fill_on_cpu(target, threads, [&](const Tensor& to) {
    std::optional<cpu::Search> search;
    if (searches && !options.feedback) {
      auto importance = checked_importance(options.importance, desc, threads);
      // In f8_e4m3 the nearest number is the best under any importance.
      if (desc.format->is_quantized())
        search.emplace(to.desc(), std::move(importance), options.method == NYB_METHOD_BEST);
    }
    const ArrayOnCpu input(values, threads);
    // Before feedback, this only finds out whether the format can hold the values.
    if (const auto failed = cpu::quantize(input.get(), to, search ? &*search : nullptr, options.stop, threads)) {
      const Culprit culprit = worst_of(values, *failed);
      Fault{Fault::kWeight, culprit.position, std::bit_cast<uint32_t>(culprit.value), desc.format->id, values.shape()}
          .raise();
    }
    if (options.feedback && desc.bytes > 0)
      cpu::quantize_with_feedback(input.get(), factor, order, to, options.stop, threads);
  });
}

void dequantize(const Tensor& tensor, const Array& out, const Threads& threads) {
  require_computes_on(*tensor.desc().format, tensor.device());
  out.require_floats();
  out.require_output(tensor.desc().shape, tensor.memory("the tensor"));
  Staging staging(tensor.device(), threads);
  const Array placed = staging.output(out);
  if (out.shape().elements() > 0) device_of(tensor.device()).dequantize(tensor, placed, threads);
  staging.finish();
}

double relative_error(const Tensor& tensor, const Array& values, const Threads& threads) {
  require_decodable(*tensor.desc().format);
  values.require_floats();
  values.require_shape(tensor.desc().shape);
  return cpu::relative_error(on_cpu(tensor, threads), values, threads);
}

}  // namespace nyb
