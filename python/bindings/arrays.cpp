// NumPy and DLPack arrays as the C API sees them.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <string>

#include "bindings.hpp"

namespace bindings {
namespace {

// These live as long as the module does.
nb::handle type_lookup;
nb::handle dtype_name;
nb::handle ndarray_type;
nb::handle empty;
nb::handle float32;  // NumPy's dtype, which is nearly every array's and so worth a shortcut

// Another library's array, taken out of its DLPack capsule.
struct Imported {
  explicit Imported(nb::handle capsule) {
    // nanobind does not check the version, and does not give the flags.
    struct VersionedHead {
      uint32_t major, minor;
      void *context, *deleter;
      uint64_t flags;
    };
    constexpr const char* kVersioned = "dltensor_versioned";
    constexpr uint64_t kReadOnly = 1;
    if (PyCapsule_IsValid(capsule.ptr(), kVersioned) != 0) {
      const auto& head = *static_cast<const VersionedHead*>(PyCapsule_GetPointer(capsule.ptr(), kVersioned));
      if (head.major != 1) {
        const std::string message = "the array comes as DLPack " + std::to_string(head.major) + "; nybble reads 1";
        throw nb::buffer_error(message.c_str());
      }
      writable = (head.flags & kReadOnly) == 0;
    }
    if (!nb::try_cast(capsule, array, false)) throw nb::type_error("__dlpack__ gave no unused DLPack capsule");
  }

  nb::capsule owner() const {
    return {new auto(array), [](void* held) noexcept { delete static_cast<nb::ndarray<nb::ro>*>(held); }};
  }

  nb::ndarray<nb::ro> array;
  bool writable = true;
};

// NumPy has no bfloat16 of its own, so such an array comes back as uint16, and the result's second item says so.
nb::tuple view_dlpack(nb::handle capsule) {
  using Code = nb::dlpack::dtype_code;
  const Imported imported(capsule);
  const auto& array = imported.array;
  if (array.device_type() != nb::device::cpu::value && array.device_type() != nb::device::cuda_host::value)
    throw nb::value_error("the array is not on the CPU or a CUDA device; move it there");
  const nb::dlpack::dtype dtype = array.dtype();
  const bool bfloat16 = type_of(dtype) == NYB_BF16;
  const auto code = static_cast<Code>(dtype.code);
  const bool number = (code == Code::Int || code == Code::UInt || (code == Code::Float && dtype.bits > 8)) &&
                      dtype.lanes == 1 && dtype.bits >= 8 && dtype.bits <= 64 && std::has_single_bit(dtype.bits);
  if (!number && !type_of(dtype)) {
    const std::string message = "the array has the DLPack type " + std::to_string(dtype.code) + " of " +
                                std::to_string(dtype.lanes) + " x " + std::to_string(dtype.bits) +
                                " bits; it must hold plain floats, integers or booleans";
    throw nb::type_error(message.c_str());
  }
  const std::vector<size_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const auto view = [&]<class... Access>(Access... /*access*/) {
    return nb::cast(nb::ndarray<nb::numpy, Access...>(const_cast<void*>(array.data()), shape.size(), shape.data(),
                                                      imported.owner(), array.stride_ptr(),
                                                      bfloat16 ? nb::dtype<uint16_t>() : dtype));
  };
  return nb::make_tuple(imported.writable ? view() : view(nb::ro{}), bfloat16);
}

// Takes a CUDA array out of its capsule. Gives an object that keeps the memory alive, the address, the name of the type
// or None, the shape, the strides in bytes, and whether the array may be written.
nb::tuple from_capsule(nb::handle capsule) {
  const Imported imported(capsule);
  const auto& array = imported.array;
  if (array.device_type() != nb::device::cuda::value && array.device_type() != nb::device::cuda_managed::value)
    throw nb::buffer_error("the array says that it is on a CUDA device, but its DLPack capsule is not");
  const std::optional<nyb_format> type = type_of(array.dtype());
  std::vector<int64_t> strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  for (int64_t& stride : strides) stride *= static_cast<int64_t>(array.itemsize());
  return nb::make_tuple(imported.owner(), reinterpret_cast<uintptr_t>(array.data()),
                        type ? nb::cast(nybble::format_info(*type).name) : nb::none(),
                        std::vector<int64_t>(array.shape_ptr(), array.shape_ptr() + array.ndim()), strides,
                        imported.writable);
}

}  // namespace

// Asking for no format string lets NumPy export any dtype. Its strides are in bytes, so any alignment works.
Array::Array(nb::handle array, int flags) {
  if (array.is_none()) return;
  if (PyObject_CheckBuffer(array.ptr()) == 0 && nb::isinstance<DeviceView>(array)) {
    array_ = nb::cast<const DeviceView&>(array).array;
    return;
  }
  const Py_buffer& view = buffer_.emplace(array, PyBUF_STRIDES | flags).view();
  array_.struct_size = sizeof(array_);
  array_.data = view.buf;
  const nb::object dtype = array.attr(dtype_name);
  array_.type = dtype.is(float32) ? nyb_format{NYB_F32} : nb::cast<nyb_format>(type_lookup(dtype));
  array_.rank = view.ndim;  // the library refuses one that is too high
  std::copy_n(view.shape, std::min<int>(view.ndim, NYB_MAX_ARRAY_RANK), array_.shape);
  std::copy_n(view.strides, std::min<int>(view.ndim, NYB_MAX_ARRAY_RANK), array_.strides_bytes);
}

bool is_float32_array(nb::handle object) {
  return object.type().is(ndarray_type) && object.attr(dtype_name).is(float32);
}

nb::object new_float32_array(const nyb_array& model, int64_t columns) {
  const nb::object shape = nb::steal(PyTuple_New(model.rank));
  if (!shape.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < model.rank; ++axis) {
    PyTuple_SetItem(shape.ptr(), axis, nb::int_(axis + 1 < model.rank ? model.shape[axis] : columns).release().ptr());
  }
  return empty(shape, float32);
}

void bind_arrays(nb::module_& module) {
  dtype_name = PyUnicode_InternFromString("dtype");
  const nb::module_ numpy = nb::module_::import_("numpy");
  ndarray_type = nb::getattr(numpy, "ndarray").release();
  empty = nb::getattr(numpy, "empty").release();
  float32 = numpy.attr(dtype_name)("float32").release();
  module.def("set_type_lookup", [](nb::callable lookup) { type_lookup = lookup.release(); });
  module.def("view_dlpack", view_dlpack);
  module.def("from_capsule", from_capsule);
}

}  // namespace bindings
