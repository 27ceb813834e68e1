/* For costs.py, which loads this beside the Python extension: small products through the C API alone. */
#include <stddef.h>

#include "nybble/nybble.h"

/* Multiplies x[1, size] by packed Q4_0 zeros [size, size], `times` times. Gives 0 on success. */
int multiply_from_c(const float* x, float* out, int64_t size, int32_t threads, int32_t times) {
  static nyb_tensor* weights;
  const nyb_tensor_desc desc = {
      .struct_size = sizeof(desc), .format = NYB_Q4_0, .layout = NYB_LAYOUT_PACKED, .rank = 2, .shape = {size, size}};
  const int64_t shape[] = {1, size};
  nyb_array input = {.struct_size = sizeof(input)};
  nyb_array output = {.struct_size = sizeof(output)};
  int failed = nyb_set_num_threads(threads) || (weights == NULL && nyb_tensor_zeros(&desc, NULL, &weights)) ||
               nyb_array_dense(x, NYB_F32, 2, shape, &input) || nyb_array_dense(out, NYB_F32, 2, shape, &output);
  for (int32_t i = 0; i < times && !failed; ++i) {
    failed = nyb_matmul(&input, weights, NULL, NYB_ACTIVATIONS_AUTO, &output, NULL);
  }
  return failed;
}
