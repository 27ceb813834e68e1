// NumPy and DLPack arrays as the C API sees them.
#include <nanobind/ndarray.h>

#include "bindings.hpp"

namespace bindings {
namespace {

// These live as long as the module does.
nb::handle type_lookup;
nb::handle dtype_name;
nb::handle ndarray_type;
nb::handle empty;
nb::handle float32;  // NumPy's dtype, which is nearly every array's and so worth a shortcut

// NumPy has no bfloat16 of its own, so that comes back as uint16, flagged.
template <class... Access>
nb::tuple view_dlpack(const nb::ndarray<Access...>& array) {
  if (array.device_type() != nb::device::cpu::value)
    throw nb::value_error("the array is not on the CPU or a CUDA device; move it there");
  const bool bfloat16 = array.dtype().code == static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat);
  const std::vector<size_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  const nb::capsule owner(new nb::ndarray<Access...>(array),
                          [](void* held) noexcept { delete static_cast<nb::ndarray<Access...>*>(held); });
  const nb::ndarray<nb::numpy, Access...> view(array.data(), shape.size(), shape.data(), owner, array.stride_ptr(),
                                               bfloat16 ? nb::dtype<uint16_t>() : array.dtype());
  return nb::make_tuple(view, bfloat16);
}

}  // namespace

// Asking for no format string lets NumPy export any dtype, and its strides are in bytes, so any alignment.
Array::Array(nb::handle array, int flags) {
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
    PyTuple_SET_ITEM(shape.ptr(), axis, nb::int_(axis + 1 < model.rank ? model.shape[axis] : columns).release().ptr());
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
  module.def("view_dlpack", view_dlpack<>, nb::arg().noconvert());
  module.def("view_dlpack", view_dlpack<nb::ro>, nb::arg().noconvert());
}

}  // namespace bindings
