// Times the OpenCL product beside a baseline on the same device: nybble's dequantize to f32, followed by CLBlast.
// The two take turns, and a figure is the median of their rounds.
#define CL_TARGET_OPENCL_VERSION 120
#include <clblast_c.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <random>

#include "nybble/nybble.hpp"

namespace {

constexpr int64_t kSide = 4096;
constexpr int kRounds = 7;

void require(int status, const char* what) {
  if (status != 0) throw std::runtime_error(std::string(what) + " failed with status " + std::to_string(status));
}

// The first device of the first platform.
struct Setting {
  Setting() {
    cl_platform_id platform = nullptr;
    require(clGetPlatformIDs(1, &platform, nullptr), "clGetPlatformIDs");
    require(clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 1, &id, nullptr), "clGetDeviceIDs");
    context = clCreateContext(nullptr, 1, &id, nullptr, nullptr, nullptr);
    queue = clCreateCommandQueue(context, id, 0, nullptr);
    device = nybble::device_from_opencl(context, id);
    threads = nybble::on_stream(queue);
  }

  cl_device_id id = nullptr;
  cl_context context;
  cl_command_queue queue;
  nyb_device device;
  nyb_threads threads{};
};

// Of f32, for both libraries.
struct Matrix {
  Matrix(const Setting& setting, int64_t rows)
      : memory(clCreateBuffer(setting.context, CL_MEM_READ_WRITE, 4 * rows * kSide, nullptr, nullptr)),
        buffer(nybble::Buffer::from_opencl(setting.device, memory, 4 * rows * kSide)),
        array(nybble::array(buffer.bytes().data(), NYB_F32, {rows, kSide}, setting.device)) {
    clReleaseMemObject(memory);  // the buffer has retained it
  }

  std::vector<float> fetch() const {
    std::vector<float> values(array.shape[0] * kSide);
    nybble::transfer(array, nybble::array(values.data(), {array.shape[0], kSide}));
    return values;
  }

  cl_mem memory;
  nybble::Buffer buffer;
  nyb_array array;
};

void require_agreement(const std::vector<float>& ours, const std::vector<float>& theirs) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < ours.size(); ++i) {
    error += std::pow(ours[i] - theirs[i], 2);
    size += std::pow(theirs[i], 2);
  }
  if (!(error < 1e-10 * size)) throw std::runtime_error("nybble and CLBlast disagree");
}

void time_rows(Setting& setting, const nybble::Tensor& weights, const float* values, int64_t rows) {
  const Matrix x(setting, rows);
  const Matrix decoded(setting, kSide);
  const Matrix ours(setting, rows);
  const Matrix theirs(setting, rows);
  nybble::transfer(nybble::array(values, {rows, kSide}), x.array);
  nybble::transfer(nybble::array(values, {rows, kSide}), theirs.array);  // CLBlast multiplies it by 0
  const std::function<void()> steps[] = {
      [&] {
        nybble::matmul(x.array, weights, ours.array, {nullptr, NYB_ACTIVATIONS_AUTO, &setting.threads});
      },
      [&] { nybble::dequantize(weights, decoded.array, &setting.threads); },
      [&] {
        require(rows == 1 ? CLBlastSgemv(CLBlastLayoutRowMajor, CLBlastTransposeNo, kSide, kSide, 1, decoded.memory, 0,
                                         kSide, x.memory, 0, 1, 0, theirs.memory, 0, 1, &setting.queue, nullptr)
                          : CLBlastSgemm(CLBlastLayoutRowMajor, CLBlastTransposeNo, CLBlastTransposeYes, rows, kSide,
                                         kSide, 1, x.memory, 0, kSide, decoded.memory, 0, kSide, 0, theirs.memory, 0,
                                         kSide, &setting.queue, nullptr),
                "CLBlast");
      }};
  std::array<double, 1 + kRounds> times[3] = {};  // the first round builds the programs
  for (int round = 0; round <= kRounds; ++round) {
    for (int step = 0; step < 3; ++step) {
      const auto start = std::chrono::steady_clock::now();
      steps[step]();
      require(clFinish(setting.queue), "clFinish");
      times[step][round] = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
    }
  }
  require_agreement(ours.fetch(), theirs.fetch());
  const auto median = [&](int step) {
    std::sort(times[step].begin() + 1, times[step].end());
    return times[step][1 + kRounds / 2];
  };
  std::printf("| %d | %.1f | %.1f | %.1f | %.2f |\n", static_cast<int>(rows), median(0), median(1), median(2),
              (median(1) + median(2)) / median(0));
}

}  // namespace

int main() try {
  Setting setting;
  std::array<char, 256> name{};
  clGetDeviceInfo(setting.id, CL_DEVICE_NAME, name.size() - 1, name.data(), nullptr);
  std::printf("%s, Q4_0 of 4096 x 4096, x in f32\n\n", name.data());
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> values(kSide * kSide);
  for (float& value : values) value = normal(random);
  const nybble::Tensor weights =
      nybble::quantize(nybble::array(values.data(), {kSide, kSide}), NYB_Q4_0).to(setting.device, NYB_LAYOUT_ROWS);
  std::puts("| Rows | nybble, ms | Dequantize, ms | CLBlast, ms | Times faster |\n|---|---|---|---|---|");
  for (const int64_t rows : {1, 4, 16, 256}) time_rows(setting, weights, values.data(), rows);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
