// Times the CUDA back end beside cuBLAS, and prints Markdown tables.
//
// Each case is a CUDA graph that goes through enough copies of its weights to keep them out of the L2 cache. The cases
// of a table take turns, and a figure is the median of their rounds.
#include <cublas_v2.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>
#include <random>

#include "nybble/cuda.cuh"
#include "nybble/nybble.hpp"

namespace {

constexpr int kSide = 8192;
constexpr int kRounds = 7;
constexpr size_t kColdBytes = 512 << 20;

cudaStream_t stream;
nyb_threads threads;

class Array {
 public:
  Array(int64_t rows, int64_t columns, nyb_format type = NYB_F16)
      : buffer_(NYB_CUDA, rows * columns * nybble::format_info(type).block_bytes),
        array_(nybble::array(buffer_.bytes().data(), type, {rows, columns}, NYB_CUDA)) {}

  const nyb_array& get() const { return array_; }
  size_t bytes() const { return buffer_.bytes().size(); }
  nyb_array first(int64_t rows) const {
    return nybble::array(array_.data, array_.type, {rows, array_.shape[1]}, NYB_CUDA);
  }

  std::vector<float> first_row() const {
    std::vector<float> values(array_.shape[1]);
    nybble::dequantize(nybble::Tensor::wrap(first(1)), nybble::array(values.data(), {1, array_.shape[1]}), &threads);
    return values;
  }

 private:
  nybble::Buffer buffer_;
  nyb_array array_;
};

Array normal(int64_t rows, int64_t columns, float mean = 0) {
  std::mt19937 random(1);
  std::normal_distribution<float> distribution(mean, 0.1F);
  std::vector<float> values(rows * columns);
  for (float& value : values) value = distribution(random);
  Array result(rows, columns);
  nybble::dequantize(nybble::Tensor::wrap(nybble::array(values.data(), {rows, columns})).to(NYB_CUDA, NYB_LAYOUT_ROWS),
                     result.get());
  nybble::synchronize(NYB_CUDA);
  return result;
}

std::vector<nybble::Tensor> cold_copies(const nybble::Tensor& tensor, nyb_layout layout) {
  std::vector<nybble::Tensor> copies;
  while (copies.size() * tensor.bytes().size() < kColdBytes) copies.push_back(tensor.to_layout(layout));
  nybble::synchronize(NYB_CUDA);
  return copies;
}

struct Case {
  size_t calls;
  std::function<void(size_t)> call;
};

// For one call of each.
std::vector<double> microseconds(const std::vector<Case>& cases) {
  std::vector<cudaGraphExec_t> graphs;
  for (const Case& each : cases) {
    each.call(0);
    cudaGraph_t graph = nullptr;
    NYBBLE_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    for (size_t i = 0; i < each.calls; ++i) each.call(i);
    NYBBLE_CUDA_CHECK(cudaStreamEndCapture(stream, &graph));
    NYBBLE_CUDA_CHECK(cudaGraphInstantiate(&graphs.emplace_back(), graph, 0));
    NYBBLE_CUDA_CHECK(cudaGraphDestroy(graph));
  }
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) NYBBLE_CUDA_CHECK(cudaEventCreate(&event));
  std::vector<std::array<float, kRounds>> rounds(cases.size());
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < cases.size(); ++i) {
      for (cudaEvent_t event : events) {  // the first launch hides the time that the second takes to start
        NYBBLE_CUDA_CHECK(cudaGraphLaunch(graphs[i], stream));
        NYBBLE_CUDA_CHECK(cudaEventRecord(event, stream));
      }
      NYBBLE_CUDA_CHECK(cudaStreamSynchronize(stream));
      NYBBLE_CUDA_CHECK(cudaEventElapsedTime(&rounds[i][round], events[0], events[1]));
    }
  }
  std::vector<double> medians;
  for (size_t i = 0; i < cases.size(); ++i) {
    std::ranges::sort(rounds[i]);
    medians.push_back(1e3 * rounds[i][kRounds / 2] / static_cast<double>(cases[i].calls));
    NYBBLE_CUDA_CHECK(cudaGraphExecDestroy(graphs[i]));
  }
  return medians;
}

void require_agreement(const Array& got, const Array& want) {
  const std::vector<float> ours = got.first_row();
  const std::vector<float> theirs = want.first_row();
  const double error = std::inner_product(ours.begin(), ours.end(), theirs.begin(), 0.0, std::plus(),
                                          [](double a, double b) { return (a - b) * (a - b); });
  if (!(error < 1e-5 * std::inner_product(theirs.begin(), theirs.end(), theirs.begin(), 0.0)))
    throw std::runtime_error("nybble and cuBLAS disagree");
}

void time_products(const Array& source) {
  cublasHandle_t cublas = nullptr;
  NYBBLE_CUDA_CHECK(cublasCreate(&cublas));
  NYBBLE_CUDA_CHECK(cublasSetStream(cublas, stream));
  const nybble::Buffer cublas_workspace(NYB_CUDA, 32 << 20);
  NYBBLE_CUDA_CHECK(cublasSetWorkspace(cublas, cublas_workspace.bytes().data(), cublas_workspace.bytes().size()));
  std::puts(
      "| Weights | Rows | nybble, us | cuBLAS f16, us | Times cuBLAS | Target on an H100 |\n|---|---|---|---|---|---|");
  for (const nyb_format format : {NYB_Q4_0, NYB_Q4_K, NYB_INT4}) {
    const auto packed = cold_copies(nybble::quantize(source.get(), format), NYB_LAYOUT_PACKED);
    const Array decoded(kSide, kSide);
    nybble::dequantize(packed[0], decoded.get());
    const auto halves = cold_copies(nybble::Tensor::wrap(decoded.get()), NYB_LAYOUT_ROWS);
    for (const int rows : {1, 4, 16, 64, 512, 4096}) {
      const nyb_array x = source.first(rows);
      const Array ours(rows, kSide);
      const Array theirs(rows, kSide);
      const nybble::Plan plan = nybble::Plan::matmul(packed[0].desc(), rows);
      const nybble::Buffer workspace(NYB_CUDA, plan.workspace_bytes());
      const auto with_nybble = [&](size_t i) {
        plan.run(nybble::operands(packed[i], &x, &ours.get(), workspace.bytes()), &threads);
      };
      const auto with_cublas = [&](size_t i) {
        const float one = 1;
        const float zero = 0;
        NYBBLE_CUDA_CHECK(cublasGemmEx(cublas, CUBLAS_OP_T, CUBLAS_OP_N, kSide, rows, kSide, &one,
                                       halves[i].bytes().data(), CUDA_R_16F, kSide, x.data, CUDA_R_16F, kSide, &zero,
                                       theirs.get().data, CUDA_R_16F, kSide, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
      };
      const std::vector<double> times = microseconds({{packed.size(), with_nybble}, {halves.size(), with_cublas}});
      require_agreement(ours, theirs);
      std::printf("| %s | %d | %.1f | %.1f | %.2f | %.2f |\n", nybble::format_info(format).name, rows, times[0],
                  times[1], times[1] / times[0],
                  rows <= 16   ? 3.0
                  : rows <= 64 ? 2.0
                               : 0.95);
    }
  }
  NYBBLE_CUDA_CHECK(cublasDestroy(cublas));
}

// Bytes count what is read and what is written, as they do for the copy that gives the bandwidth.
void time_streaming(const Array& source) {
  const Array out(kSide, kSide);
  const Array floats(kSide, kSide, NYB_F32);
  const Array flags(kSide, 4 * kSide, NYB_BOOL);
  const auto copy = [&](size_t /*call*/) {
    NYBBLE_CUDA_CHECK(
        cudaMemcpyAsync(flags.get().data, floats.get().data, floats.bytes(), cudaMemcpyDeviceToDevice, stream));
  };
  std::puts("\n| Operation | GB/s | Share of a copy's bandwidth (target 80%) |\n|---|---|---|");
  const auto report = [&](const std::string& name, size_t bytes, const Case& work) {
    const std::vector<double> times = microseconds({work, {4, copy}});
    const double rate = static_cast<double>(bytes) / times[0];
    std::printf("| %s | %.0f | %.0f%% |\n", name.c_str(), rate / 1e3,
                100 * rate / (2 * static_cast<double>(floats.bytes()) / times[1]));
  };
  std::vector<int32_t> order(kSide);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(2));
  const nybble::Buffer id_memory(NYB_CUDA, sizeof(int32_t) * kSide);
  const nyb_array ids = nybble::array(id_memory.bytes().data(), NYB_I32, {kSide}, NYB_CUDA);
  nybble::transfer(nybble::array(order.data(), {kSide}), ids);
  for (const nyb_format format : {NYB_Q4_0, NYB_Q4_K, NYB_INT4, NYB_Q8_0}) {
    for (const nyb_layout layout : {NYB_LAYOUT_PACKED, NYB_LAYOUT_ROWS}) {
      const auto copies = cold_copies(nybble::quantize(source.get(), format), layout);
      const std::string name =
          nybble::format_info(format).name + std::string(layout == NYB_LAYOUT_ROWS ? " rows" : " packed");
      const size_t bytes = copies[0].bytes().size();
      report("dequantize " + name + " to f16", bytes + out.bytes(),
             {copies.size(), [&](size_t i) { nybble::dequantize(copies[i], out.get(), &threads); }});
      report("gather " + name + " to f32", bytes + floats.bytes(),
             {copies.size(),
              [&](size_t i) { nybble::gather(copies[i], ids, floats.get(), NYB_OUT_OF_RANGE_ERROR, &threads); }});
    }
  }
  const Array positive_halves = normal(kSide, kSide, 1);
  const Array positive(kSide, kSide, NYB_F32);
  nybble::unary(NYB_RELU, positive_halves.get(), positive.get(), &threads);
  const auto time_unary = [&](const std::string& name, nyb_unary_op op, const Array& from, const Array& to) {
    report(name, from.bytes() + to.bytes(),
           {4, [&](size_t /*call*/) { nybble::unary(op, from.get(), to.get(), &threads); }});
  };
  nyb_unary_op op = NYB_SQRT;
  for (const std::string name : {"sqrt", "rsqrt", "log", "reciprocal", "relu"}) {
    time_unary(name + " f32", op, positive, floats);
    time_unary(name + " f16", op++, positive_halves, out);
  }
  time_unary("logical_not", NYB_LOGICAL_NOT, flags, flags);
}

// A search waits for the GPU, so no graph can hold it. Its time does not depend on the factor's entries.
void time_searches(const Array& source) {
  const Array factor(kSide, kSide, NYB_F32);
  nybble::unary(NYB_RELU, normal(kSide, kSide, 1).get(), factor.get(), &threads);
  std::vector<int32_t> columns(kSide);
  std::iota(columns.begin(), columns.end(), 0);
  const nyb_array order = nybble::array(columns.data(), {kSide});
  std::puts("\n| Format | `best`, ns for each weight | With feedback |\n|---|---|---|");
  for (const nyb_format format : {NYB_Q4_0, NYB_Q4_K, NYB_Q6_K, NYB_IQ2_XS}) {
    nyb_tensor_desc desc = nybble::describe(format, {kSide, kSide});
    desc.device = NYB_CUDA;
    nybble::Tensor target(desc);
    const auto nanoseconds = [&](const nyb_array* feedback, const nyb_array* turns) {
      const nyb_quantize_options options{sizeof(options), NYB_METHOD_BEST, 0, nullptr, feedback, turns, {}, {}};
      const auto start = std::chrono::steady_clock::now();
      nybble::quantize(source.get(), target, &options, &threads);
      return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / kSide / kSide;
    };
    nanoseconds(nullptr, nullptr);  // the first call loads the kernels
    std::printf("| %s | %.2f | %.2f |\n", nybble::format_info(format).name, nanoseconds(nullptr, nullptr),
                nanoseconds(&factor.get(), &order));
  }
}

}  // namespace

int main() try {
  nybble::device_from_name("cuda");
  cudaDeviceProp properties{};
  NYBBLE_CUDA_CHECK(cudaGetDeviceProperties(&properties, 0));
  std::printf("%s, N = K = %d, x and results in f16\n\n", properties.name, kSide);
  NYBBLE_CUDA_CHECK(cudaStreamCreate(&stream));  // which waits for the default stream, where the weights are made
  threads = nybble::on_stream(stream);
  const Array source = normal(kSide, kSide);
  time_products(source);
  time_streaming(source);
  time_searches(source);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
