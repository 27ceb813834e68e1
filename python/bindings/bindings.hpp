// What the parts of the extension share. The extension is a client of the public C++ wrapper, like any other.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <chrono>
#include <memory>
#include <optional>
#include <thread>

#include "nybble/nybble.hpp"

namespace bindings {

namespace nb = nanobind;

// A Python object's memory, which cannot move or go while this lives.
class Buffer {
 public:
  Buffer(nb::handle object, int flags) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }

  const Py_buffer& view() const { return view_; }

 private:
  Py_buffer view_{};
};

// NOLINTNEXTLINE(performance-no-int-to-ptr)
inline void* to_pointer(uintptr_t address) { return reinterpret_cast<void*>(address); }
inline nyb_threads on_stream(uintptr_t stream) { return nybble::on_stream(to_pointer(stream)); }

// The base of Python's DeviceArray, which keeps the memory alive.
struct DeviceView {
  nyb_array array;
};

// Presents a DeviceView, a NumPy array or None to the C API. The function given to `set_type_lookup` maps dtypes to
// formats.
class Array {
 public:
  static constexpr int kOutput = PyBUF_WRITABLE;

  explicit Array(nb::handle array, int flags = 0);

  const nyb_array& get() const { return array_; }
  const nyb_array* or_null() const { return array_.struct_size == 0 ? nullptr : &array_; }
  bool is_read_only() const { return buffer_ && buffer_->view().readonly != 0; }

 private:
  std::optional<Buffer> buffer_;
  nyb_array array_{};
};

// Whether it is a NumPy array of f32, and not of a subclass.
bool is_float32_array(nb::handle object);
// Makes a NumPy array of the model's shape, except that its last axis is `columns` long.
nb::object new_float32_array(const nyb_array& model, int64_t columns);

struct Tensor {
  Tensor(nybble::Tensor wrapped, bool is_writable, std::shared_ptr<void> borrowed = nullptr)
      : memory(std::move(borrowed)), tensor(std::move(wrapped)), writable(is_writable) {}

  std::shared_ptr<void> memory;  // holds the memory in place if it is Python's, and is otherwise null
  nybble::Tensor tensor;
  bool writable;
};

class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ReleasedGil& operator=(const ReleasedGil&) = delete;

  // Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its stack, which
  // would abort the process here. The thread waits for the end instead.
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

template <class Work>
auto without_gil(Work work) {
  const ReleasedGil released;
  return work();
}

// Calls work(threads) without the GIL, for the built-in pool and this stream.
template <class Work>
void run_on(uintptr_t stream, Work work) {
  const nyb_threads threads = on_stream(stream);
  without_gil([&] { work(&threads); });
}

nb::tuple shape_of(const nyb_tensor_desc& desc);
// Gives nothing for a DLPack type that devices do not take.
std::optional<nyb_format> type_of(nb::dlpack::dtype dtype);

void bind_arrays(nb::module_& module);
void bind_devices(nb::module_& module);
void bind_tensors(nb::module_& module);
void bind_operations(nb::module_& module);
void bind_gguf(nb::module_& module);
void bind_torch(nb::module_& module);
void bind_torch_steps(nb::module_& module);

}  // namespace bindings
