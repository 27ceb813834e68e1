/* A linear layer as an engine would run it: all memory is the engine's, and the run allocates nothing. */
#include <nybble/nybble.h>
#include <stdio.h>
#include <stdlib.h>

enum { kOutputs = 4, kDepth = 64 };

static void check(nyb_status status) {
  if (status == NYB_OK) return;
  fprintf(stderr, "%s\n", nyb_last_error());
  exit(1);
}

static nyb_array matrix(float* data, int64_t rows, int64_t columns) {
  const int64_t shape[] = {rows, columns};
  nyb_array array = {.struct_size = sizeof(array)};
  check(nyb_array_dense(data, NYB_F32, 2, shape, &array));
  return array;
}

int main(void) {
  float w[kOutputs][kDepth];
  float x[kDepth];
  float y[kOutputs];
  for (int k = 0; k < kDepth; ++k) {
    x[k] = 0.5F;
    for (int n = 0; n < kOutputs; ++n) w[n][k] = (float)n;
  }

  /* Once, when the model loads: quantize straight into the packed layout, in the engine's buffer. */
  const nyb_tensor_desc desc = {.struct_size = sizeof(desc),
                                .format = NYB_Q4_0,
                                .layout = NYB_LAYOUT_PACKED,
                                .rank = 2,
                                .shape = {kOutputs, kDepth}};
  const nyb_array values = matrix(&w[0][0], kOutputs, kDepth);
  size_t bytes = 0;
  check(nyb_tensor_bytes(&desc, &bytes));
  void* packed_memory = malloc(bytes);
  nyb_tensor* packed = NULL;
  check(nyb_tensor_wrap(&desc, packed_memory, bytes, &packed));
  check(nyb_quantize(&values, packed, NULL, NULL));

  /* Once for each batch size: plan. */
  const nyb_array input = matrix(x, 1, kDepth);
  const nyb_array out = matrix(y, 1, kOutputs);
  nyb_operands operands = {.struct_size = sizeof(operands), .weights = packed, .input = &input, .out = &out};
  nyb_plan* plan = NULL;
  check(nyb_plan_matmul(&desc, 1, NYB_ACTIVATIONS_AUTO, 0, &plan));
  operands.workspace_bytes = nyb_plan_workspace_bytes(plan);
  operands.workspace = malloc(operands.workspace_bytes);

  /* For each token: run. */
  check(nyb_run(plan, &operands, NULL));
  for (int n = 0; n < kOutputs; ++n) printf("%.3f\n", y[n]);

  free(operands.workspace);
  nyb_plan_destroy(plan);
  nyb_tensor_destroy(packed);
  free(packed_memory);
  return 0;
}
