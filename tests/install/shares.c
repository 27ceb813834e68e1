/* Runs the guide's function for threads that already run, which the test appends, and prints the product. */
#include <nybble/nybble.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { kThreads = 3, kOutputs = 48, kDepth = 64 };

nyb_status run_my_share(const nyb_plan* plan, const nyb_operands* operands, int thread, int threads,
                        pthread_barrier_t* barrier);

static nyb_plan* shared_plan;
static nyb_operands shared_operands;
static pthread_barrier_t shared_barrier;

static void check(nyb_status status) {
  if (status != NYB_OK) abort();
}

static void* work(void* index) {
  check(run_my_share(shared_plan, &shared_operands, *(int*)index, kThreads, &shared_barrier));
  return NULL;
}

int main(void) {
  static float w[kOutputs][kDepth];
  static float x[kDepth] = {1};
  static float y[kOutputs];
  for (int n = 0; n < kOutputs; ++n) w[n][0] = (float)n;
  nyb_array values = {.struct_size = sizeof(values)};
  nyb_array input = values;
  nyb_array out = values;
  const nyb_tensor_desc desc = {
      .struct_size = sizeof(desc), .format = NYB_Q4_0, .rank = 2, .shape = {kOutputs, kDepth}};
  check(nyb_array_dense(w, NYB_F32, 2, desc.shape, &values));
  check(nyb_array_dense(x, NYB_F32, 1, &desc.shape[1], &input));
  check(nyb_array_dense(y, NYB_F32, 1, &desc.shape[0], &out));
  nyb_tensor* weights = NULL;
  check(nyb_tensor_create(&desc, &weights));
  check(nyb_quantize(&values, weights, NULL, NULL));

  check(nyb_plan_matmul(&desc, 1, NYB_ACTIVATIONS_AUTO, kThreads, &shared_plan));
  const size_t bytes = nyb_plan_workspace_bytes(shared_plan);
  shared_operands = (nyb_operands){.struct_size = sizeof(nyb_operands),
                                   .weights = weights,
                                   .input = &input,
                                   .out = &out,
                                   .workspace = malloc(bytes),
                                   .workspace_bytes = bytes};
  pthread_barrier_init(&shared_barrier, NULL, kThreads);
  pthread_t team[kThreads];
  int indices[kThreads] = {0, 1, 2};
  for (int i = 0; i < kThreads; ++i) pthread_create(&team[i], NULL, work, &indices[i]);
  for (int i = 0; i < kThreads; ++i) pthread_join(team[i], NULL);
  for (int n = 0; n < kOutputs; ++n) printf("%.0f\n", y[n]);
  return 0;
}
