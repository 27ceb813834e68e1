// The device header's checked calls with the real driver API and cuBLAS, as C++17. It needs no GPU.
#include <cublas_v2.h>
#include <cuda.h>

#include <cstdio>

#include "nybble/cuda.cuh"

// In place of the driver's, which a machine without a GPU lacks.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): its pStr is not in our style.
CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_NOT_READY ? "CUDA_ERROR_NOT_READY" : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

namespace {

enum Unknown { kFine, kBroken };

template <class Call>
void print_failure(Call call) {
  try {
    call();
  } catch (const nybble::cuda::Error& error) {
    std::printf("%d: %s\n", error.code(), error.what());
  }
}

}  // namespace

int main() {
  print_failure([] { NYBBLE_CUDA_CHECK(kFine); });
  print_failure([] { NYBBLE_CUDA_CHECK(cublasSetStream(nullptr, nullptr)); });
  print_failure([] { NYBBLE_CUDA_CHECK(CUDA_ERROR_NOT_READY); });
  print_failure([] { NYBBLE_CUDA_CHECK(kBroken); });
}
