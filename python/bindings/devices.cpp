// Devices, their memory, and the export of their arrays through DLPack.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"

namespace bindings {
namespace {

using Code = nb::dlpack::dtype_code;

struct Element {
  nyb_format type;
  Code code;
};

constexpr std::array kElements{Element{NYB_F32, Code::Float},   Element{NYB_F16, Code::Float},
                               Element{NYB_BF16, Code::Bfloat}, Element{NYB_I8, Code::Int},
                               Element{NYB_I32, Code::Int},     Element{NYB_I64, Code::Int},
                               Element{NYB_BOOL, Code::Bool}};

nb::dlpack::dtype dtype_of(const Element& element) {
  return {static_cast<uint8_t>(element.code), static_cast<uint8_t>(8 * nybble::format_info(element.type).block_bytes),
          1};
}

void construct(DeviceView* view, uintptr_t address, nyb_format type, const std::vector<int64_t>& shape,
               const std::vector<int64_t>& strides_bytes, nyb_device device) {
  view->array = nybble::array(to_pointer(address), type, {shape}, device);
  std::copy_n(strides_bytes.begin(), std::min(strides_bytes.size(), shape.size()), view->array.strides_bytes);
}

// Gives an object that has __dlpack__ and keeps the view alive.
nb::object exporter_of(const DeviceView& view) {
  const nyb_array& array = view.array;
  const nb::dlpack::dtype dtype = dtype_of(*std::ranges::find(kElements, array.type, &Element::type));
  const std::vector<size_t> shape(array.shape, array.shape + array.rank);
  std::vector<int64_t> strides(array.strides_bytes, array.strides_bytes + array.rank);
  for (int64_t& stride : strides) stride /= dtype.bits / 8;
  const nb::object self = nb::find(view);
  const auto exported = [&]<class... Access>(Access... /*access*/) {
    return nb::cast(nb::ndarray<nb::array_api, Access...>(array.data, shape.size(), shape.data(), self, strides.data(),
                                                          dtype, nb::device::cuda::value, array.device - NYB_CUDA));
  };
  return nb::cast<bool>(self.attr("_writable")) ? exported() : exported(nb::ro{});
}

}  // namespace

std::optional<nyb_format> type_of(nb::dlpack::dtype dtype) {
  const auto element = std::ranges::find(kElements, dtype, dtype_of);
  return element == kElements.end() ? std::nullopt : std::optional(element->type);
}

void bind_devices(nb::module_& module) {
  using nb::arg;
  nb::class_<DeviceView>(module, "DeviceView").def("__init__", construct).def("_exporter", exporter_of);
  nb::class_<nybble::Buffer>(module, "Buffer")
      .def(
          "__init__",
          [](nybble::Buffer* buffer, nyb_device device, size_t bytes, std::optional<uintptr_t> stream) {
            const nyb_threads threads = on_stream(stream.value_or(0));
            without_gil([&] { new (buffer) nybble::Buffer(device, bytes, stream ? &threads : nullptr); });
          },
          arg(), arg(), arg().none())
      .def_prop_ro("address",
                   [](const nybble::Buffer& self) { return reinterpret_cast<uintptr_t>(self.bytes().data()); });

  module.def("devices", [] { return without_gil(nybble::devices); });
  module.def("device_from_name", nybble::device_from_name);
  module.def("device_name", nybble::device_name);
  module.def("device_layouts", nybble::device_layouts);
  module.def("synchronize", [](nyb_device device) { without_gil([&] { nybble::synchronize(device); }); });
  module.def("transfer", [](nb::handle source, nb::handle target) {
    const Array from(source);
    const Array to(target, Array::kOutput);
    without_gil([&] { nybble::transfer(from.get(), to.get()); });
  });
}

}  // namespace bindings
