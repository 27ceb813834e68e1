// NumPy and DLPack arrays as the C API sees them.
#include <nanobind/ndarray.h>

#include "bindings.hpp"

namespace bindings {
namespace {

// Both live as long as the module does.
nb::handle type_lookup;
nb::handle dtype_name;

// NumPy has no bfloat16 of its own, so that comes back as uint16, flagged.
template <class... Access>
nb::tuple view_dlpack(const nb::ndarray<Access...>& array) {
  if (array.device_type() != nb::device::cpu::value)
    throw nb::value_error("the array is not on the CPU; move it there");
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
Array::Array(nb::handle array, int flags) : buffer_(array, PyBUF_STRIDES | flags) {
  const Py_buffer& view = buffer_.view();
  array_.struct_size = sizeof(array_);
  array_.data = view.buf;
  array_.type = nb::cast<nyb_format>(type_lookup(array.attr(dtype_name)));
  array_.rank = view.ndim;  // the library refuses one that is too high
  std::copy_n(view.shape, std::min<int>(view.ndim, NYB_MAX_ARRAY_RANK), array_.shape);
  std::copy_n(view.strides, std::min<int>(view.ndim, NYB_MAX_ARRAY_RANK), array_.strides_bytes);
}

void bind_arrays(nb::module_& module) {
  dtype_name = PyUnicode_InternFromString("dtype");
  module.def("set_type_lookup", [](nb::callable lookup) { type_lookup = lookup.release(); });
  module.def("view_dlpack", view_dlpack<>, nb::arg().noconvert());
  module.def("view_dlpack", view_dlpack<nb::ro>, nb::arg().noconvert());
}

}  // namespace bindings
