// Stands in for the toolkit's header of this name.
#pragma once

#include <cuda_runtime.h>

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
