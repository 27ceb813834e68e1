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

static nyb_tensor* tensor_in_own_memory(const nyb_tensor_desc* desc, void** memory) {
  size_t bytes = 0;
  nyb_tensor* tensor = NULL;
  check(nyb_tensor_bytes(desc, &bytes));
  *memory = malloc(bytes);
  check(nyb_tensor_wrap(desc, *memory, bytes, &tensor));
  return tensor;
}

int main(void) {
  float w[kOutputs][kDepth];
  float x[kDepth];
  float y[kOutputs];
  for (int k = 0; k < kDepth; ++k) {
    x[k] = 0.5F;
    for (int n = 0; n < kOutputs; ++n) w[n][k] = (float)n;
  }

  /* Once, when the model loads: quantize and pack. */
  nyb_tensor_desc desc = {.struct_size = sizeof(desc), .format = NYB_Q4_0, .rank = 2, .shape = {kOutputs, kDepth}};
  const nyb_array values = matrix(&w[0][0], kOutputs, kDepth);
  void* rows_memory = NULL;
  void* packed_memory = NULL;
  nyb_tensor* rows = tensor_in_own_memory(&desc, &rows_memory);
  desc.layout = NYB_LAYOUT_PACKED;
  nyb_tensor* packed = tensor_in_own_memory(&desc, &packed_memory);
  check(nyb_quantize(&values, rows, NULL, NULL));
  check(nyb_tensor_copy(rows, packed, NULL));
  nyb_tensor_destroy(rows);
  free(rows_memory);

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
