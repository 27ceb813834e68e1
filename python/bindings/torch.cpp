// The operations as nybble.torch calls them: on DLPack capsules of either device, and on torch's threads or stream.
#include <nanobind/stl/vector.h>

#include <numeric>
#include <string>

#include "bindings.hpp"
#include "torch_team.hpp"

namespace bindings {
namespace {

using Capsule = nb::ndarray<nb::ro>;

nyb_device device_of(const Capsule& tensor) {
  if (tensor.device_type() == nb::device::cuda::value) return NYB_CUDA + tensor.device_id();
  if (tensor.device_type() == nb::device::cpu::value || tensor.device_type() == nb::device::cuda_host::value)
    return NYB_CPU;
  throw nb::value_error("a tensor is on a device that nybble.torch does not run on; expected the CPU or CUDA");
}

nyb_array array_of(const Capsule& tensor) {
  nyb_array array{};
  array.struct_size = sizeof(array);
  array.data = const_cast<void*>(tensor.data());
  const std::optional<nyb_format> type = type_of(tensor.dtype());
  if (!type) throw nb::type_error("a tensor has a type that nybble.torch does not take");
  array.type = *type;
  array.device = device_of(tensor);
  array.rank = static_cast<int32_t>(tensor.ndim());  // the library refuses one that is too high
  for (int axis = 0; axis < std::min<int>(array.rank, NYB_MAX_ARRAY_RANK); ++axis) {
    array.shape[axis] = static_cast<int64_t>(tensor.shape(axis));
    array.strides_bytes[axis] = tensor.stride(axis) * static_cast<int64_t>(tensor.itemsize());
  }
  return array;
}

// The wrapper is made anew for each call, because torch may move a tensor's bytes between calls.
nybble::Tensor weights_in(const Capsule& memory, nyb_tensor_desc desc) {
  desc.device = device_of(memory);
  const size_t bytes = nybble::tensor_bytes(desc);
  if (memory.ndim() != 1 || memory.itemsize() != 1 || memory.size() != bytes || (bytes > 1 && memory.stride(0) != 1)) {
    const std::string message = "memory is not the " + std::to_string(bytes) + " contiguous bytes that it describes";
    throw nb::value_error(message.c_str());
  }
  return nybble::Tensor::wrap_const(desc, {static_cast<const std::byte*>(memory.data()), bytes});
}

// The multiply-adds of a product in which each row of `array` meets all of the weights.
double work_of(std::span<const nybble::Tensor> weights, const nyb_array& array) {
  const auto product = [](const int64_t* sizes, int count) {
    return std::accumulate(sizes, sizes + std::clamp<int>(count, 0, NYB_MAX_ARRAY_RANK), 1.0,
                           [](double total, int64_t size) { return total * static_cast<double>(size); });
  };
  double elements = 0;
  for (const nybble::Tensor& each : weights) {
    const nyb_tensor_desc desc = each.desc();
    elements += product(desc.shape, desc.rank);
  }
  return elements * product(array.shape, array.rank - 1);
}

// The arguments that all the operations have in common.
struct Call {
  nybble::Tensor weights;
  nyb_array out;
  nyb_threads threads;
};

void linear(const Call& call, const Capsule& x, const Capsule& bias, nyb_activations activations) {
  const nyb_array input = array_of(x);
  const nyb_array addend = bias.is_valid() ? array_of(bias) : nyb_array{};
  without_gil([&] {
    nybble::matmul(input, call.weights, call.out, {bias.is_valid() ? &addend : nullptr, activations, &call.threads});
  });
}

void expert_linear(const Call& call, const Capsule& x, const Capsule& bias, nyb_activations activations,
                   const Capsule& ids) {
  const nyb_array input = array_of(x);
  const nyb_array addend = bias.is_valid() ? array_of(bias) : nyb_array{};
  const nyb_array picks = array_of(ids);
  without_gil([&] {
    nybble::expert_matmul(input, call.weights, picks, call.out,
                          {bias.is_valid() ? &addend : nullptr, activations, &call.threads}, NYB_OUT_OF_RANGE_ZERO);
  });
}

void embedding(const Call& call, const Capsule& ids) {
  const nyb_array picks = array_of(ids);
  without_gil([&] { nybble::gather(call.weights, picks, call.out, NYB_OUT_OF_RANGE_ERROR, &call.threads); });
}

// Dequantizes as many rows or experts as `out` has, from `first` on.
void dequantize(const Call& call, int64_t first) {
  const bool whole = first == 0 && call.out.shape[0] == call.weights.desc().shape[0];
  without_gil([&] {
    if (whole) return nybble::dequantize(call.weights, call.out, &call.threads);
    nybble::dequantize(call.weights.slice(first, call.out.shape[0]), call.out, &call.threads);
  });
}

template <class... Own>
auto method(void (*operation)(const Call&, Own...)) {
  return [operation](TorchTeam& self, const Capsule& memory, const nyb_tensor_desc& desc, const Capsule& out,
                     int32_t threads, uintptr_t stream, Own... own) {
    Call call{weights_in(memory, desc), array_of(out), {}};
    call.threads = self.threads(threads, stream, work_of({&call.weights, 1}, call.out));
    operation(call, own...);
  };
}

// The weights of a whole layer, with a bias or None for each. It keeps their memory alive.
struct TorchLayer {
  TorchLayer(std::vector<Capsule> memories, const std::vector<nyb_tensor_desc>& descs,
             const std::vector<nb::handle>& given_biases, nyb_activations mode)
      : held(std::move(memories)), biases(descs.size()), activations(mode) {
    weights.reserve(descs.size());
    for (size_t i = 0; i < descs.size(); ++i) {
      weights.push_back(weights_in(held.at(i), descs[i]));
      if (!given_biases.at(i).is_none()) biases[i] = array_of(held.emplace_back(nb::cast<Capsule>(given_biases[i])));
    }
  }
  TorchLayer(const TorchLayer&) = delete;
  TorchLayer& operator=(const TorchLayer&) = delete;

  std::vector<Capsule> held;
  std::vector<nybble::Tensor> weights;
  std::vector<nyb_array> biases;  // all zeros where there is none
  nyb_activations activations;
};

void joint_linear(TorchTeam& team, const TorchLayer& layer, const std::vector<Capsule>& outs, int32_t count,
                  uintptr_t stream, const Capsule& x) {
  std::vector<nyb_array> outputs(layer.weights.size());
  std::vector<nybble::JointProduct> products;
  products.reserve(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    outputs[i] = array_of(outs.at(i));
    products.push_back({layer.weights[i], outputs[i], layer.biases[i].struct_size == 0 ? nullptr : &layer.biases[i]});
  }
  const nyb_array input = array_of(x);
  const nyb_threads threads = team.threads(count, stream, work_of(layer.weights, input));
  without_gil([&] { nybble::joint_matmul(input, products, layer.activations, &threads); });
}

// The weights are gate, up and down, or else gate and up as one, and down. With ids they are stacks of experts.
void mlp(TorchTeam& team, const TorchLayer& layer, const Capsule& out, int32_t count, uintptr_t stream,
         const Capsule& x, nyb_gating gating, const Capsule& ids, const Capsule& factors) {
  const std::vector<nybble::Tensor>& weights = layer.weights;
  const nybble::Mlp parts{weights.at(0), weights.size() > 2 ? &weights[1] : nullptr, weights.back(), gating};
  const nyb_array input = array_of(x);
  const nyb_array output = array_of(out);
  const nyb_threads threads = team.threads(count, stream, work_of(layer.weights, input));
  if (!ids.is_valid() || !factors.is_valid())
    return without_gil([&] { nybble::gated_mlp(input, parts, output, layer.activations, &threads); });
  const nyb_array picks = array_of(ids);
  const nyb_array expert_weights = array_of(factors);
  without_gil([&] {
    nybble::expert_mlp(input, parts, picks, expert_weights, output, NYB_OUT_OF_RANGE_ZERO, layer.activations, &threads);
  });
}

}  // namespace

void bind_torch(nb::module_& module) {
  const nb::arg any;
  const auto optional = nb::arg().none();
  nb::class_<TorchLayer>(module, "TorchLayer")
      .def(nb::init<std::vector<Capsule>, const std::vector<nyb_tensor_desc>&, const std::vector<nb::handle>&,
                    nyb_activations>());
  nb::class_<TorchTeam>(module, "TorchKernels")
      .def(nb::init<uintptr_t, int>())
      .def(nb::init<uintptr_t, uintptr_t, uintptr_t>())
      .def("linear", method(linear), any, any, any, any, any, any, optional, any)
      .def("expert_linear", method(expert_linear), any, any, any, any, any, any, optional, any, any)
      .def("joint_linear", joint_linear)
      .def("mlp", mlp, any, any, any, any, any, any, optional, optional)
      .def("embedding", method(embedding))
      .def("dequantize", method(dequantize));
}

}  // namespace bindings
