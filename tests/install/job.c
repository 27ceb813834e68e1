/* The main job: quantizes, goes through a GGUF file, and multiplies. Prints the version if all is right. */
#include <nybble/nybble.h>
#include <stdio.h>
#include <stdlib.h>

enum { kOutputs = 24, kDepth = 256 };

static void expect(int holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

static void check(nyb_status status) { expect(status == NYB_OK, nyb_last_error()); }

static nyb_array matrix(float* data, int64_t rows, int64_t columns) {
  const int64_t shape[] = {rows, columns};
  nyb_array array = {.struct_size = sizeof(array)};
  check(nyb_array_dense(data, NYB_F32, 2, shape, &array));
  return array;
}

static nyb_tensor* through_a_file(const nyb_tensor* tensor, const nyb_tensor_desc* desc) {
  nyb_gguf_writer* writer = NULL;
  check(nyb_gguf_writer_create("job.gguf", &writer));
  check(nyb_gguf_writer_declare(writer, (nyb_string){"w", 1}, desc));
  check(nyb_gguf_writer_write(writer, tensor));
  check(nyb_gguf_writer_commit(writer));
  nyb_gguf_writer_destroy(writer);

  nyb_gguf* file = NULL;
  nyb_tensor* loaded = NULL;
  check(nyb_gguf_open("job.gguf", &file));
  check(nyb_gguf_tensor(file, 0, &loaded));
  nyb_gguf_close(file);
  return loaded;
}

int main(void) {
  /* Each block of w has the integers from -8 to 7, which Q4_0 holds exactly. So does int8 hold x, which reaches 127. */
  static float w[kOutputs][kDepth];
  float x[kDepth];
  float y[kOutputs];
  for (int k = 0; k < kDepth; ++k) {
    x[k] = (float)(127 - k % 32 * 7);
    for (int n = 0; n < kOutputs; ++n) w[n][k] = (float)((3 * k + n) % 16 - 8);
  }

  const nyb_tensor_desc desc = {
      .struct_size = sizeof(desc), .format = NYB_Q4_0, .rank = 2, .shape = {kOutputs, kDepth}};
  const nyb_array values = matrix(&w[0][0], kOutputs, kDepth);
  nyb_tensor* quantized = NULL;
  check(nyb_tensor_create(&desc, &quantized));
  check(nyb_quantize(&values, quantized, NULL, NULL));
  nyb_tensor* loaded = through_a_file(quantized, &desc);

  const nyb_array input = matrix(x, 1, kDepth);
  const nyb_array out = matrix(y, 1, kOutputs);
  check(nyb_matmul(&input, loaded, NULL, NYB_ACTIVATIONS_AUTO, &out, NULL));
  for (int n = 0; n < kOutputs; ++n) {
    float sum = 0;
    for (int k = 0; k < kDepth; ++k) sum += x[k] * w[n][k];
    expect(y[n] == sum, "the product is wrong");
  }

  /* An exception is thrown and caught within the library, in a program that knows no C++. */
  expect(nyb_matmul(&out, loaded, NULL, NYB_ACTIVATIONS_AUTO, &input, NULL) == NYB_ERROR_VALUE, "a wrong shape passed");
  nyb_tensor_destroy(loaded);
  nyb_tensor_destroy(quantized);
  puts(nyb_version());
  return 0;
}
