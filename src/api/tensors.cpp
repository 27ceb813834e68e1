// The C entry points that make and convert tensors.
#include <vector>

#include "api/boundary.hpp"
#include "ops/operations.hpp"

using namespace nyb;
using namespace nyb::api;

nyb_status nyb_tensor_bytes(const nyb_tensor_desc* desc, size_t* bytes) {
  return guarded([&] { required(bytes, "bytes") = to_desc(desc).bytes; });
}

nyb_status nyb_tensor_create(const nyb_tensor_desc* desc, nyb_tensor** tensor) {
  return create(tensor, [&] { return allocate_tensor(to_desc(desc)); });
}

nyb_status nyb_tensor_zeros(const nyb_tensor_desc* desc, const nyb_threads* threads, nyb_tensor** tensor) {
  return create(tensor, [&] { return zero_tensor(to_desc(desc), to_threads(threads)); });
}

nyb_status nyb_tensor_wrap(const nyb_tensor_desc* desc, void* data, size_t bytes, nyb_tensor** tensor) {
  return create(tensor, [&] {
    return wrap_tensor(to_desc(desc), {static_cast<std::byte*>(data), bytes}, Access::kWritable);
  });
}

nyb_status nyb_tensor_wrap_const(const nyb_tensor_desc* desc, const void* data, size_t bytes, nyb_tensor** tensor) {
  auto* first = static_cast<std::byte*>(const_cast<void*>(data));
  return create(tensor, [&] { return wrap_tensor(to_desc(desc), {first, bytes}, Access::kReadOnly); });
}

nyb_status nyb_tensor_wrap_array(const nyb_array* values, nyb_tensor** tensor) {
  return create(tensor, [&] { return wrap_array(to_array(values, "the weights", Where::kAnywhere)); });
}

void nyb_tensor_destroy(nyb_tensor* tensor) { delete tensor; }

nyb_status nyb_tensor_describe(const nyb_tensor* tensor, nyb_tensor_desc* desc) {
  return guarded([&] { give_desc(required(tensor, "tensor").tensor.desc(), desc); });
}

nyb_status nyb_tensor_data(const nyb_tensor* tensor, const void** data, size_t* bytes) {
  return guarded([&] {
    required(tensor, "tensor").tensor.require_contiguous();
    required(data, "data") = tensor->tensor.data();
    required(bytes, "bytes") = tensor->tensor.desc().bytes;
  });
}

nyb_status nyb_tensor_slice(const nyb_tensor* tensor, int64_t first, int64_t count, nyb_tensor** view) {
  return create(view, [&] { return slice_tensor(required(tensor, "tensor").tensor, first, count); });
}

nyb_status nyb_tensor_index(const nyb_tensor* tensor, int64_t index, nyb_tensor** view) {
  return create(view, [&] { return index_tensor(required(tensor, "tensor").tensor, index); });
}

nyb_status nyb_tensor_copy(const nyb_tensor* source, nyb_tensor* target, const nyb_threads* threads) {
  return guarded(
      [&] { copy_tensor(required(source, "source").tensor, required(target, "target").tensor, to_threads(threads)); });
}

nyb_status nyb_tensor_take(const nyb_tensor* source, const nyb_array* indices, nyb_tensor* target,
                           const nyb_threads* threads) {
  return guarded([&] {
    take_rows(required(source, "source").tensor, to_array(indices, "the list of rows"),
              required(target, "target").tensor, to_threads(threads));
  });
}

nyb_status nyb_tensor_join(const nyb_tensor* const* sources, size_t count, nyb_tensor* target,
                           const nyb_threads* threads) {
  return guarded([&] {
    if (count > 0) required(sources, "sources");
    std::vector<const Tensor*> tensors;
    for (const nyb_tensor* source : std::span(sources, count)) tensors.push_back(&required(source, "a source").tensor);
    join_tensors(tensors, required(target, "target").tensor, to_threads(threads));
  });
}

nyb_status nyb_from_affine(const nyb_array* codes, const nyb_array* scale, const nyb_array* offset, nyb_tensor* target,
                           const nyb_threads* threads) {
  return guarded([&] {
    from_affine({to_array(codes, "codes"), to_array(scale, "scale"), to_optional_array(offset, "offset")},
                required(target, "target").tensor, to_threads(threads));
  });
}

nyb_status nyb_to_affine(const nyb_tensor* tensor, const nyb_array* codes, const nyb_array* scale,
                         const nyb_array* offset, const nyb_threads* threads) {
  return guarded([&] {
    to_affine(required(tensor, "tensor").tensor,
              {to_array(codes, "codes"), to_array(scale, "scale"), to_optional_array(offset, "offset")},
              to_threads(threads));
  });
}

nyb_status nyb_mnn_sizes(const nyb_tensor_desc* desc, int64_t* tile_bytes, int64_t* table_entries) {
  return guarded([&] {
    const auto [bytes, entries] = mnn_sizes(to_desc(desc));
    required(tile_bytes, "tile_bytes") = bytes;
    required(table_entries, "table_entries") = entries;
  });
}

nyb_status nyb_from_mnn(const nyb_array* tiles, const nyb_array* table, float coef, nyb_tensor* target,
                        const nyb_threads* threads) {
  return guarded([&] {
    from_mnn(to_array(tiles, "tiles"), to_array(table, "table"), coef, required(target, "target").tensor,
             to_threads(threads));
  });
}

nyb_status nyb_to_mnn(const nyb_tensor* tensor, const nyb_array* tiles, const nyb_array* table,
                      const nyb_threads* threads, float* coef) {
  return guarded([&] {
    float& result = required(coef, "coef");
    result = to_mnn(required(tensor, "tensor").tensor, to_array(tiles, "tiles"), to_array(table, "table"),
                    to_threads(threads));
  });
}

nyb_status nyb_choose_scale(const nyb_array* values, int32_t which, const nyb_threads* threads, nyb_tensor_desc* desc) {
  return guarded([&] {
    nyb_tensor_desc& given = sized(desc, "the description");
    const Scaling chosen = choose_scaling(to_array(values, "the array", Where::kAnywhere), format_of(given.format),
                                          to_scaling(given), which, to_threads(threads));
    given.scale = chosen.scale;
    given.zero_point = chosen.zero_point;
  });
}

nyb_status nyb_quantize(const nyb_array* values, nyb_tensor* target, const nyb_quantize_options* options,
                        const nyb_threads* threads) {
  return guarded([&] {
    const nyb_quantize_options given = options == nullptr ? nyb_quantize_options{} : sized(options, "options");
    require_unreserved(given.reserved, "options");
    const QuantizeOptions asked{given.method, to_optional_array(given.importance, "the importance", Where::kAnywhere),
                                to_optional_array(given.feedback, "the feedback", Where::kAnywhere),
                                to_optional_array(given.order, "the order", Where::kAnywhere),
                                Stop(given.should_stop, given.stop_context)};
    quantize(to_array(values, "the array", Where::kAnywhere), required(target, "target").tensor, asked,
             to_threads(threads));
  });
}

nyb_status nyb_dequantize(const nyb_tensor* tensor, const nyb_array* out, const nyb_threads* threads) {
  return guarded([&] {
    dequantize(required(tensor, "tensor").tensor, to_array(out, "out", Where::kAnywhere), to_threads(threads));
  });
}

nyb_status nyb_relative_error(const nyb_tensor* tensor, const nyb_array* values, const nyb_threads* threads,
                              double* error) {
  return guarded([&] {
    required(error, "error") =
        relative_error(required(tensor, "tensor").tensor, to_array(values, "the array"), to_threads(threads));
  });
}
