// nybble.h for C++20: handles that free themselves, and errors as exceptions. nybble.h documents the behaviour.
#ifndef NYBBLE_NYBBLE_HPP
#define NYBBLE_NYBBLE_HPP

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "nybble.h"

namespace nybble {

class Error : public std::runtime_error {
 public:
  Error(nyb_status status, int system_code, const char* message)
      : std::runtime_error(message), status_(status), system_code_(system_code) {}

  nyb_status status() const { return status_; }
  // The errno of a NYB_ERROR_IO.
  int system_code() const { return system_code_; }

 private:
  nyb_status status_;
  int system_code_;
};

inline void check(nyb_status status) {
  if (status == NYB_OK) return;
  const int system_code = errno;
  throw Error(status, system_code, nyb_last_error());
}

namespace detail {

template <auto kDestroy>
struct Deleter {
  void operator()(auto* handle) const { kDestroy(handle); }
};

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<Handle, Deleter<kDestroy>>;

// Calls a C function that leaves a result in its last argument, and gives that result.
template <class... Parameters>
auto result_of(nyb_status (*function)(Parameters...), auto... arguments) {
  std::remove_pointer_t<std::tuple_element_t<sizeof...(arguments), std::tuple<Parameters...>>> result{};
  if constexpr (requires { result.struct_size; }) result.struct_size = sizeof(result);
  check(function(arguments..., &result));
  return result;
}

// Collects what a C function such as nyb_format_at gives for each index below `count`.
auto results_of(size_t count, auto function, auto... arguments) {
  std::vector<decltype(result_of(function, arguments..., count))> all(count);
  for (size_t i = 0; i < count; ++i) all[i] = result_of(function, arguments..., i);
  return all;
}

// A path as the C API takes it.
inline std::string utf8_of(const std::filesystem::path& path) {
  const std::u8string utf8 = path.u8string();
  return {utf8.begin(), utf8.end()};
}

}  // namespace detail

// A shape as an argument, which may be a list such as {4, 256} or any contiguous range of int64_t.
struct Extents : std::span<const int64_t> {
  using span::span;  // NOLINT(modernize-use-equals-default)
  Extents(std::initializer_list<int64_t> extents) : span(extents.begin(), extents.size()) {}
  Extents(std::span<const int64_t> extents) : span(extents) {}  // NOLINT(google-explicit-constructor)
};

inline const char* instruction_set() { return detail::result_of(nyb_instruction_set); }
inline void set_num_threads(int32_t count) { check(nyb_set_num_threads(count)); }
inline int32_t get_num_threads() { return detail::result_of(nyb_get_num_threads); }
inline nyb_ceilings measure_ceilings(const nyb_threads* threads = nullptr) {
  return detail::result_of(nyb_measure_ceilings, threads);
}

inline std::vector<nyb_device> devices() {
  const size_t count = nyb_device_count();
  if (count == 0) check(NYB_ERROR_MEMORY);
  return detail::results_of(count, nyb_device_at);
}

inline nyb_device device_from_name(const std::string& name) {
  return detail::result_of(nyb_device_from_name, name.c_str());
}

inline const char* device_name(nyb_device device) { return detail::result_of(nyb_device_name, device); }
inline uint32_t device_layouts(nyb_device device, nyb_format format) {
  return detail::result_of(nyb_device_layouts, device, format);
}
inline bool computes_on(nyb_device device, nyb_format format) {
  return detail::result_of(nyb_device_computes_on, device, format) != 0;
}
inline nyb_device device_from_opencl(void* context, void* device_id) {
  return detail::result_of(nyb_device_from_opencl, context, device_id);
}
inline std::vector<nyb_kernel_info> kernels(nyb_device device = NYB_CPU) {
  return detail::results_of(detail::result_of(nyb_kernel_count, device), nyb_kernel_at, device);
}
inline void synchronize(nyb_device device) { check(nyb_synchronize(device)); }
// Chooses the built-in pool for work on the CPU, and this stream for work on a device.
inline nyb_threads on_stream(void* stream) { return {sizeof(nyb_threads), 0, nullptr, nullptr, stream}; }

class Buffer {
 public:
  Buffer(nyb_device device, size_t bytes, const nyb_threads* threads = nullptr)
      : handle_(detail::result_of(nyb_buffer_create, device, bytes, threads)), bytes_(bytes) {}

  // Wraps the first `bytes` of a cl_mem.
  static Buffer from_opencl(nyb_device device, void* memory, size_t bytes, void* table = nullptr) {
    return {detail::result_of(nyb_buffer_from_opencl, device, memory, table), bytes};
  }

  std::span<std::byte> bytes() const { return {static_cast<std::byte*>(nyb_buffer_data(handle_.get())), bytes_}; }

 private:
  Buffer(nyb_buffer* handle, size_t bytes) : handle_(handle), bytes_(bytes) {}

  detail::Owned<nyb_buffer, nyb_buffer_destroy> handle_;
  size_t bytes_;
};

inline nyb_format format_from_name(const std::string& name) {
  return detail::result_of(nyb_format_from_name, name.c_str());
}

inline nyb_format_info format_info(nyb_format format) { return detail::result_of(nyb_format_describe, format); }

inline std::vector<nyb_format> formats() { return detail::results_of(nyb_format_count(), nyb_format_at); }

// Describes contiguous row-major data. Change its strides_bytes for any other order.
inline nyb_array array(const void* data, nyb_format type, Extents shape, nyb_device device = NYB_CPU) {
  auto result = detail::result_of(nyb_array_dense, data, type, static_cast<int32_t>(shape.size()), shape.data());
  result.device = device;
  return result;
}
inline nyb_array array(const float* data, Extents shape) { return array(data, NYB_F32, shape); }
inline nyb_array array(const int8_t* data, Extents shape) { return array(data, NYB_I8, shape); }
inline nyb_array array(const bool* data, Extents shape) { return array(data, NYB_BOOL, shape); }
inline nyb_array array(const int32_t* data, Extents shape) { return array(data, NYB_I32, shape); }
inline nyb_array array(const int64_t* data, Extents shape) { return array(data, NYB_I64, shape); }

inline void transfer(const nyb_array& source, const nyb_array& target, const nyb_threads* threads = nullptr) {
  check(nyb_array_transfer(&source, &target, threads));
}

// A rank that is too high is refused where the description is used. Set any group size, scale or device in the result.
inline nyb_tensor_desc describe(nyb_format format, Extents shape, nyb_layout layout = NYB_LAYOUT_ROWS) {
  nyb_tensor_desc desc{};
  desc.struct_size = sizeof(desc);
  desc.format = format;
  desc.layout = layout;
  desc.rank = static_cast<int32_t>(shape.size());
  std::copy_n(shape.begin(), std::min<size_t>(shape.size(), NYB_MAX_TENSOR_RANK), desc.shape);
  return desc;
}

inline size_t tensor_bytes(const nyb_tensor_desc& desc) { return detail::result_of(nyb_tensor_bytes, &desc); }

class Tensor {
 public:
  // Takes ownership of the handle.
  explicit Tensor(nyb_tensor* handle) : handle_(handle) {}
  // Makes a tensor in memory of its own, to be filled by quantize() or copy_from().
  explicit Tensor(const nyb_tensor_desc& desc) : Tensor(detail::result_of(nyb_tensor_create, &desc)) {}

  static Tensor zeros(const nyb_tensor_desc& desc, const nyb_threads* threads = nullptr) {
    return Tensor(detail::result_of(nyb_tensor_zeros, &desc, threads));
  }

  // These three view the caller's memory, which must outlive the tensor.
  static Tensor wrap(const nyb_tensor_desc& desc, std::span<std::byte> memory) {
    return Tensor(detail::result_of(nyb_tensor_wrap, &desc, memory.data(), memory.size()));
  }
  static Tensor wrap_const(const nyb_tensor_desc& desc, std::span<const std::byte> memory) {
    return Tensor(detail::result_of(nyb_tensor_wrap_const, &desc, memory.data(), memory.size()));
  }
  static Tensor wrap(const nyb_array& values) { return Tensor(detail::result_of(nyb_tensor_wrap_array, &values)); }

  nyb_tensor* get() { return handle_.get(); }
  const nyb_tensor* get() const { return handle_.get(); }
  nyb_tensor_desc desc() const { return detail::result_of(nyb_tensor_describe, get()); }

  std::span<const std::byte> bytes() const {
    const void* data = nullptr;
    const auto size = detail::result_of(nyb_tensor_data, get(), &data);
    return {static_cast<const std::byte*>(data), size};
  }

  // These two give views along the first axis, which share this tensor's memory.
  Tensor slice(int64_t first, int64_t count) const {
    return Tensor(detail::result_of(nyb_tensor_slice, get(), first, count));
  }
  Tensor operator[](int64_t index) const { return Tensor(detail::result_of(nyb_tensor_index, get(), index)); }

  void copy_from(const Tensor& source, const nyb_threads* threads = nullptr) {
    check(nyb_tensor_copy(source.get(), get(), threads));
  }

  // These two give a copy in memory of its own.
  Tensor to_layout(nyb_layout layout, const nyb_threads* threads = nullptr) const {
    return to(desc().device, layout, layout == desc().layout ? desc().storage : NYB_STORAGE_BUFFER, threads);
  }
  Tensor to(nyb_device device, nyb_layout layout, nyb_storage storage = NYB_STORAGE_BUFFER,
            const nyb_threads* threads = nullptr) const {
    nyb_tensor_desc changed = desc();
    changed.device = device;
    changed.storage = storage;
    changed.layout = layout;
    Tensor result(changed);
    result.copy_from(*this, threads);
    return result;
  }

 private:
  detail::Owned<nyb_tensor, nyb_tensor_destroy> handle_;
};

// Copies a tensor into the fastest layout that its format has on its device.
inline Tensor pack(const Tensor& tensor, const nyb_threads* threads = nullptr) {
  const nyb_tensor_desc desc = tensor.desc();
  for (const nyb_layout layout : {NYB_LAYOUT_PACKED, NYB_LAYOUT_PLANAR}) {
    if ((device_layouts(desc.device, desc.format) >> layout & 1) != 0) return tensor.to_layout(layout, threads);
  }
  return tensor.to_layout(desc.layout, threads);
}

namespace detail {

// Allocates such a tensor with `count` entries along its first axis. If x8 cannot hold that many rows, it takes rows.
inline Tensor resized(nyb_tensor_desc desc, int64_t count) {
  desc.shape[0] = count;
  if (desc.layout == NYB_LAYOUT_X8 && desc.rank == 2 && count % 8 != 0) desc.layout = NYB_LAYOUT_ROWS;
  return Tensor(desc);
}

inline Tensor join(std::span<const Tensor* const> tensors, bool stacking, const nyb_threads* threads) {
  if (tensors.empty()) throw Error(NYB_ERROR_VALUE, 0, "there are no tensors to join; it takes at least one");
  std::vector<const nyb_tensor*> handles;
  int64_t count = 0;
  for (const Tensor* tensor : tensors) {
    handles.push_back(tensor->get());
    count = std::min<int64_t>(count + (stacking ? 1 : tensor->desc().shape[0]), INT64_MAX / 2);
  }
  nyb_tensor_desc desc = tensors[0]->desc();
  if (stacking) std::shift_right(desc.shape, desc.shape + NYB_MAX_TENSOR_RANK, 1);
  desc.rank += stacking ? 1 : 0;
  if (stacking) desc.storage = NYB_STORAGE_BUFFER;  // an image holds one matrix
  Tensor result = resized(desc, count);
  check(nyb_tensor_join(handles.data(), handles.size(), result.get(), threads));
  return result;
}

}  // namespace detail

// These three keep the first tensor's layout where they can.
inline Tensor take(const Tensor& tensor, const nyb_array& indices, const nyb_threads* threads = nullptr) {
  const nyb_tensor_desc desc = tensor.desc();
  Tensor result = detail::resized(desc, desc.rank > 1 && indices.rank == 1 ? indices.shape[0] : 0);
  check(nyb_tensor_take(tensor.get(), &indices, result.get(), threads));
  return result;
}

inline Tensor concatenate(const std::vector<const Tensor*>& tensors, const nyb_threads* threads = nullptr) {
  return detail::join(tensors, false, threads);
}

inline Tensor stack(const std::vector<const Tensor*>& tensors, const nyb_threads* threads = nullptr) {
  return detail::join(tensors, true, threads);
}

struct AffineArrays {
  const nyb_array& codes;
  const nyb_array& scale;
  const nyb_array* offset = nullptr;
};

inline void from_affine(const AffineArrays& arrays, Tensor& target, const nyb_threads* threads = nullptr) {
  check(nyb_from_affine(&arrays.codes, &arrays.scale, arrays.offset, target.get(), threads));
}

inline void to_affine(const Tensor& tensor, const AffineArrays& arrays, const nyb_threads* threads = nullptr) {
  check(nyb_to_affine(tensor.get(), &arrays.codes, &arrays.scale, arrays.offset, threads));
}

struct MnnSizes {
  int64_t tile_bytes;
  int64_t table_entries;
};

inline MnnSizes mnn_sizes(const nyb_tensor_desc& desc) {
  MnnSizes sizes{};
  check(nyb_mnn_sizes(&desc, &sizes.tile_bytes, &sizes.table_entries));
  return sizes;
}

inline void from_mnn(const nyb_array& tiles, const nyb_array& table, float coef, Tensor& target,
                     const nyb_threads* threads = nullptr) {
  check(nyb_from_mnn(&tiles, &table, coef, target.get(), threads));
}

// Gives MNN's coef, the factor by which it has multiplied the table.
inline float to_mnn(const Tensor& tensor, const nyb_array& tiles, const nyb_array& table,
                    const nyb_threads* threads = nullptr) {
  return detail::result_of(nyb_to_mnn, tensor.get(), &tiles, &table, threads);
}

inline void choose_scale(const nyb_array& values, nyb_tensor_desc& desc,
                         int32_t which = NYB_CHOOSE_SCALE | NYB_CHOOSE_ZERO_POINT,
                         const nyb_threads* threads = nullptr) {
  check(nyb_choose_scale(&values, which, threads, &desc));
}

inline void quantize(const nyb_array& values, Tensor& target, const nyb_quantize_options* options = nullptr,
                     const nyb_threads* threads = nullptr) {
  check(nyb_quantize(&values, target.get(), options, threads));
}

// Quantizes into a new tensor in the rows layout, on the values' device. int4 and int8 get symmetric groups of 128, and
// a per-tensor type gets a scale and zero point that span the values.
inline Tensor quantize(const nyb_array& values, nyb_format format, const nyb_quantize_options* options = nullptr,
                       const nyb_threads* threads = nullptr) {
  nyb_tensor_desc desc = describe(format, {values.shape, static_cast<size_t>(values.rank)});
  desc.device = values.device;
  if (format_info(format).family == NYB_FAMILY_PER_TENSOR)
    choose_scale(values, desc, NYB_CHOOSE_SCALE | NYB_CHOOSE_ZERO_POINT, threads);
  Tensor result(desc);
  quantize(values, result, options, threads);
  return result;
}

inline void dequantize(const Tensor& tensor, const nyb_array& out, const nyb_threads* threads = nullptr) {
  check(nyb_dequantize(tensor.get(), &out, threads));
}

inline double relative_error(const Tensor& tensor, const nyb_array& values, const nyb_threads* threads = nullptr) {
  return detail::result_of(nyb_relative_error, tensor.get(), &values, threads);
}

struct MatmulOptions {
  const nyb_array* bias = nullptr;
  nyb_activations activations = NYB_ACTIVATIONS_AUTO;
  const nyb_threads* threads = nullptr;
};

inline void matmul(const nyb_array& x, const Tensor& weights, const nyb_array& out, const MatmulOptions& options = {}) {
  check(nyb_matmul(&x, weights.get(), options.bias, options.activations, &out, options.threads));
}

inline void matmul_accumulate(const nyb_array& x, const Tensor& weights, const nyb_array& out,
                              const MatmulOptions& options = {}) {
  check(nyb_matmul_accumulate(&x, weights.get(), options.bias, options.activations, &out, options.threads));
}

struct JointProduct {
  const Tensor& weights;
  nyb_array out;
  const nyb_array* bias = nullptr;
};

inline void joint_matmul(const nyb_array& x, const std::vector<JointProduct>& products,
                         nyb_activations activations = NYB_ACTIVATIONS_AUTO, const nyb_threads* threads = nullptr) {
  const size_t count = products.size();
  std::vector<const nyb_tensor*> weights(count);
  std::vector<const nyb_array*> biases(count);
  std::vector<const nyb_array*> outs(count);
  for (size_t i = 0; i < count; ++i) {
    weights[i] = products[i].weights.get();
    biases[i] = products[i].bias;
    outs[i] = &products[i].out;
  }
  check(nyb_joint_matmul(&x, weights.data(), count, biases.data(), activations, outs.data(), threads));
}

// Multiplies two tensors of per-tensor types exactly.
inline void matmul(const Tensor& x, const Tensor& weights, const nyb_array& out, const nyb_array* bias = nullptr,
                   const nyb_threads* threads = nullptr) {
  check(nyb_exact_matmul(x.get(), weights.get(), bias, &out, threads));
}

inline void grouped_matmul(const nyb_array& x, const Tensor& weights, const nyb_array& groups, nyb_grouping grouping,
                           const nyb_array& out, const MatmulOptions& options = {}) {
  check(nyb_grouped_matmul(&x, weights.get(), &groups, grouping, options.bias, options.activations, &out,
                           options.threads));
}

inline void expert_matmul(const nyb_array& x, const Tensor& weights, const nyb_array& ids, const nyb_array& out,
                          const MatmulOptions& options = {}, nyb_out_of_range out_of_range = NYB_OUT_OF_RANGE_ERROR) {
  check(nyb_expert_matmul(&x, weights.get(), &ids, out_of_range, options.bias, options.activations, &out,
                          options.threads));
}

struct Mlp {
  const Tensor& gate;
  const Tensor* up;  // null if gate has up's rows after its own
  const Tensor& down;
  nyb_gating gating = NYB_GATING_SILU;

  const nyb_tensor* up_or_null() const { return up == nullptr ? nullptr : up->get(); }
};

inline void gated_mlp(const nyb_array& x, const Mlp& mlp, const nyb_array& out,
                      nyb_activations activations = NYB_ACTIVATIONS_AUTO, const nyb_threads* threads = nullptr) {
  check(nyb_gated_mlp(&x, mlp.gate.get(), mlp.up_or_null(), mlp.down.get(), mlp.gating, activations, &out, threads));
}

inline void expert_mlp(const nyb_array& x, const Mlp& mlp, const nyb_array& ids, const nyb_array& expert_weights,
                       const nyb_array& out, nyb_out_of_range out_of_range = NYB_OUT_OF_RANGE_ERROR,
                       nyb_activations activations = NYB_ACTIVATIONS_AUTO, const nyb_threads* threads = nullptr) {
  check(nyb_expert_mlp(&x, mlp.gate.get(), mlp.up_or_null(), mlp.down.get(), &ids, &expert_weights, out_of_range,
                       mlp.gating, activations, &out, threads));
}

inline void unary(nyb_unary_op op, const nyb_array& x, const nyb_array& out, const nyb_threads* threads = nullptr) {
  check(nyb_unary(op, &x, &out, threads));
}

inline void gather(const Tensor& weights, const nyb_array& ids, const nyb_array& out,
                   nyb_out_of_range out_of_range = NYB_OUT_OF_RANGE_ERROR, const nyb_threads* threads = nullptr) {
  check(nyb_gather(weights.get(), &ids, out_of_range, &out, threads));
}

// The result points to its arguments. Set its other fields where the plan takes them.
inline nyb_operands operands(const Tensor& weights, const nyb_array* input, const nyb_array* out,
                             std::span<std::byte> workspace, const nyb_array* bias = nullptr) {
  nyb_operands result{};
  result.struct_size = sizeof(result);
  result.weights = weights.get();
  result.input = input;
  result.bias = bias;
  result.out = out;
  result.workspace = workspace.data();
  result.workspace_bytes = workspace.size();
  return result;
}

inline nyb_operands operands(const Mlp& mlp, const nyb_array* input, const nyb_array* out,
                             std::span<std::byte> workspace) {
  nyb_operands result = operands(mlp.down, input, out, workspace);
  result.gate = mlp.gate.get();
  result.up = mlp.up_or_null();
  return result;
}

class Plan {
 public:
  static Plan matmul(const nyb_tensor_desc& weights, int64_t rows, nyb_activations activations = NYB_ACTIVATIONS_AUTO,
                     int32_t max_threads = 0) {
    return Plan(detail::result_of(nyb_plan_matmul, &weights, rows, activations, max_threads));
  }

  static Plan grouped_matmul(const nyb_tensor_desc& weights, int64_t rows, nyb_grouping grouping,
                             nyb_activations activations = NYB_ACTIVATIONS_AUTO, int32_t max_threads = 0) {
    return Plan(detail::result_of(nyb_plan_grouped_matmul, &weights, rows, grouping, activations, max_threads));
  }

  static Plan expert_matmul(const nyb_tensor_desc& weights, int64_t ids,
                            nyb_out_of_range out_of_range = NYB_OUT_OF_RANGE_ERROR,
                            nyb_activations activations = NYB_ACTIVATIONS_AUTO, int32_t max_threads = 0) {
    return Plan(detail::result_of(nyb_plan_expert_matmul, &weights, ids, out_of_range, activations, max_threads));
  }

  static Plan matmul_list(const std::vector<nyb_tensor_desc>& weights, int64_t rows,
                          nyb_activations activations = NYB_ACTIVATIONS_AUTO, int32_t max_threads = 0) {
    return Plan(detail::result_of(nyb_plan_matmul_list, pointers_to(weights).data(), weights.size(), rows, activations,
                                  max_threads));
  }

  static Plan joint_matmul(const std::vector<nyb_tensor_desc>& weights, int64_t rows,
                           nyb_activations activations = NYB_ACTIVATIONS_AUTO, int32_t max_threads = 0) {
    return Plan(detail::result_of(nyb_plan_joint_matmul, pointers_to(weights).data(), weights.size(), rows, activations,
                                  max_threads));
  }

  // These two serve any MLP whose tensors have the same descriptions.
  static Plan gated_mlp(const Mlp& like, int64_t rows, nyb_activations activations = NYB_ACTIVATIONS_AUTO,
                        int32_t max_threads = 0) {
    return for_mlp(nyb_plan_gated_mlp, like, rows, like.gating, activations, max_threads);
  }
  static Plan expert_mlp(const Mlp& like, int64_t rows, int64_t experts_per_token,
                         nyb_out_of_range out_of_range = NYB_OUT_OF_RANGE_ERROR,
                         nyb_activations activations = NYB_ACTIVATIONS_AUTO, int32_t max_threads = 0) {
    return for_mlp(nyb_plan_expert_mlp, like, rows, experts_per_token, out_of_range, like.gating, activations,
                   max_threads);
  }

  static Plan gather(const nyb_tensor_desc& weights, int64_t ids,
                     nyb_out_of_range out_of_range = NYB_OUT_OF_RANGE_ERROR, int32_t max_threads = 0) {
    return Plan(detail::result_of(nyb_plan_gather, &weights, ids, out_of_range, max_threads));
  }

  const nyb_plan* get() const { return handle_.get(); }
  size_t workspace_bytes() const { return nyb_plan_workspace_bytes(get()); }
  int64_t phases() const { return nyb_plan_phases(get()); }
  nyb_kernel_info kernel(nyb_format input_type = NYB_F32) const {
    return detail::result_of(nyb_plan_kernel, get(), input_type);
  }

  void run(const nyb_operands& operands, const nyb_threads* threads = nullptr) const {
    check(nyb_run(get(), &operands, threads));
  }

  void run_once(const nyb_operands& operands, const nyb_threads* threads = nullptr) const {
    check(nyb_run_once(get(), &operands, threads));
  }

  void run_share(const nyb_operands& operands, int64_t phase, int32_t share, int32_t shares) const {
    check(nyb_run_share(get(), &operands, phase, share, shares));
  }

 private:
  explicit Plan(nyb_plan* handle) : handle_(handle) {}

  static std::vector<const nyb_tensor_desc*> pointers_to(const std::vector<nyb_tensor_desc>& weights) {
    std::vector<const nyb_tensor_desc*> each(weights.size());
    for (size_t i = 0; i < each.size(); ++i) each[i] = &weights[i];
    return each;
  }

  template <class Function, class... Arguments>
  static Plan for_mlp(Function function, const Mlp& like, Arguments... arguments) {
    const nyb_tensor_desc gate = like.gate.desc();
    const nyb_tensor_desc up = like.up == nullptr ? gate : like.up->desc();
    const nyb_tensor_desc down = like.down.desc();
    return Plan(detail::result_of(function, &gate, like.up == nullptr ? nullptr : &up, &down, arguments...));
  }

  detail::Owned<nyb_plan, nyb_plan_destroy> handle_;
};

class GgufFile {
 public:
  struct TensorInfo {
    std::string_view name;
    nyb_tensor_desc desc;
  };

  explicit GgufFile(const std::filesystem::path& path)
      : handle_(detail::result_of(nyb_gguf_open, detail::utf8_of(path).c_str())) {}

  const nyb_gguf* get() const { return handle_.get(); }

  size_t shard_count() const { return nyb_gguf_shard_count(get()); }
  std::filesystem::path shard_path(size_t index) const {
    const std::string_view utf8 = detail::result_of(nyb_gguf_shard_path, get(), index);
    return std::u8string(utf8.begin(), utf8.end());
  }

  size_t metadata_count() const { return nyb_gguf_metadata_count(get()); }
  nyb_metadata metadata(size_t index) const { return detail::result_of(nyb_gguf_metadata, get(), index); }

  size_t tensor_count() const { return nyb_gguf_tensor_count(get()); }
  TensorInfo tensor_info(size_t index) const {
    nyb_string name{};
    const auto desc = detail::result_of(nyb_gguf_tensor_info, get(), index, &name);
    return {{name.data, name.size}, desc};
  }
  nyb_stored_tensor tensor_stored(size_t index) const {
    return detail::result_of(nyb_gguf_tensor_stored, get(), index);
  }

  Tensor tensor(size_t index) const { return Tensor(detail::result_of(nyb_gguf_tensor, get(), index)); }
  Tensor tensor(const std::string& name) const {
    return tensor(detail::result_of(nyb_gguf_find_tensor, get(), name.c_str()));
  }

 private:
  detail::Owned<nyb_gguf, nyb_gguf_close> handle_;
};

class GgufWriter {
 public:
  explicit GgufWriter(const std::filesystem::path& path)
      : handle_(detail::result_of(nyb_gguf_writer_create, detail::utf8_of(path).c_str())) {}

  void add_metadata(const nyb_metadata& entry) { check(nyb_gguf_writer_add_metadata(handle_.get(), &entry)); }
  void declare(std::string_view name, const nyb_tensor_desc& desc) {
    check(nyb_gguf_writer_declare(handle_.get(), {name.data(), name.size()}, &desc));
  }
  void write(const Tensor& tensor) { check(nyb_gguf_writer_write(handle_.get(), tensor.get())); }
  void commit() { check(nyb_gguf_writer_commit(handle_.get())); }

 private:
  detail::Owned<nyb_gguf_writer, nyb_gguf_writer_destroy> handle_;
};

}  // namespace nybble

#endif
