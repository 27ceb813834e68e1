// Tensors and the operations on them.
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <optional>

#include "bindings.hpp"

namespace bindings {
namespace {

// The threads of an OpenMP runtime that the process has already loaded, reached through its GOMP_parallel.
class OpenMpThreads {
 public:
  explicit OpenMpThreads(uintptr_t gomp_parallel)
      : parallel_(reinterpret_cast<Parallel>(gomp_parallel)) {}  // NOLINT(performance-no-int-to-ptr)

  nyb_threads team(int32_t count) { return {sizeof(nyb_threads), count, parallel_for, this}; }

 private:
  using Parallel = void (*)(void (*work)(void*), void* context, unsigned threads, unsigned flags);

  struct Job {
    nyb_task task;
    void* context;
    int32_t tasks;
    std::atomic<int32_t> next;
  };

  // Asks for the runtime's usual team, since it ends and restarts threads whenever the size changes.
  static void parallel_for(void* self, int32_t tasks, nyb_task task, void* context) {
    Job shared{task, context, tasks, 0};
    const auto work = [](void* given) {
      Job& job = *static_cast<Job*>(given);
      for (int32_t index = job.next++; index < job.tasks; index = job.next++) job.task(job.context, index);
    };
    static_cast<OpenMpThreads*>(self)->parallel_(work, &shared, 0, 0);
  }

  Parallel parallel_;
};

// Calls work(threads) without the GIL: `count` of the OpenMP runtime's, or the built-in pool if there is none.
template <class Work>
void run_on(OpenMpThreads* openmp, int32_t count, Work work) {
  const nyb_threads team = openmp == nullptr ? nyb_threads{} : openmp->team(count);
  without_gil([&] { work(openmp == nullptr ? nullptr : &team); });
}

Tensor wrap(nb::handle data, nyb_format format, const std::vector<int64_t>& shape) {
  auto buffer = std::make_unique<Buffer>(data, PyBUF_STRIDES);
  if (PyBuffer_IsContiguous(&buffer->view(), 'C') == 0) throw nb::value_error("the buffer is not contiguous; copy it");
  nybble::Tensor tensor = nybble::Tensor::wrap_const(nybble::describe(format, shape), buffer->bytes());
  if (tensor.bytes().size() != buffer->bytes().size()) {
    const std::string message = "the buffer has " + std::to_string(buffer->bytes().size()) +
                                " bytes; this format and shape take " + std::to_string(tensor.bytes().size());
    throw nb::value_error(message.c_str());
  }
  return Tensor(std::move(tensor), std::move(buffer));
}

auto memory_of(const Tensor& self) {
  const auto bytes = self.tensor.bytes();
  return nb::ndarray<nb::numpy, const uint8_t>(reinterpret_cast<const uint8_t*>(bytes.data()), {bytes.size()},
                                               nb::find(self));
}

void matmul(nb::handle x, const Tensor& weights, nb::handle bias, nyb_activations activations, nb::handle out,
            OpenMpThreads* openmp, int32_t count) {
  const Array input(x);
  const Array output(out, Array::kOutput);
  std::optional<Array> addend;
  if (!bias.is_none()) addend.emplace(bias);
  run_on(openmp, count, [&](const nyb_threads* threads) {
    nybble::matmul(input.get(), weights.tensor, output.get(),
                   {addend ? &addend->get() : nullptr, activations, threads});
  });
}

void gather(const Tensor& weights, nb::handle ids, nyb_out_of_range out_of_range, nb::handle out, OpenMpThreads* openmp,
            int32_t count) {
  const Array input(ids);
  const Array output(out, Array::kOutput);
  run_on(openmp, count, [&](const nyb_threads* threads) {
    nybble::gather(weights.tensor, input.get(), output.get(), out_of_range, threads);
  });
}

}  // namespace

nb::tuple shape_of(const nyb_tensor_desc& desc) {
  return nb::tuple(nb::cast(std::vector<int64_t>(desc.shape, desc.shape + desc.rank)));
}

void bind_tensors(nb::module_& module) {
  using nb::arg;
  nb::class_<OpenMpThreads>(module, "OpenMpThreads").def(nb::init<uintptr_t>());

  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("format", [](const Tensor& self) { return nybble::format_info(self.tensor.desc().format).name; })
      .def_prop_ro("layout", [](const Tensor& self) { return self.tensor.desc().layout; })
      .def_prop_ro("shape", [](const Tensor& self) { return shape_of(self.tensor.desc()); })
      .def_prop_ro("nbytes", [](const Tensor& self) { return self.tensor.bytes().size(); })
      .def("memory", memory_of)
      .def("copy", [](const Tensor& self, nyb_layout layout) {
        return Tensor(without_gil([&] { return self.tensor.to_layout(layout); }));
      });

  module.def("tensor_bytes", [](nyb_format format, const std::vector<int64_t>& shape) {
    return nybble::tensor_bytes(nybble::describe(format, shape));
  });
  module.def("wrap", wrap);
  module.def("quantize", [](nb::handle values, nyb_format format) {
    const Array input(values);
    return Tensor(without_gil([&] { return nybble::quantize(input.get(), format); }));
  });
  module.def("dequantize", [](const Tensor& tensor, nb::handle out) {
    const Array output(out, Array::kOutput);
    without_gil([&] { nybble::dequantize(tensor.tensor, output.get()); });
  });
  module.def("relative_error", [](const Tensor& tensor, nb::handle values) {
    const Array input(values);
    return without_gil([&] { return nybble::relative_error(tensor.tensor, input.get()); });
  });
  module.def("matmul", matmul, arg(), arg(), arg().none(), arg(), arg(), arg("openmp") = nb::none(), arg("count") = 0);
  module.def("gather", gather, arg(), arg(), arg(), arg(), arg("openmp") = nb::none(), arg("count") = 0);
}

}  // namespace bindings
