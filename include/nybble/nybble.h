/* nybble's C API (C99): quantized tensors and the operations on them.
 *
 * Shapes are row-major. A weight is [N, K] and its blocks run along K.
 * A call that can fail returns a nyb_status and leaves a message for nyb_last_error(); none aborts.
 * A struct that starts with `struct_size` may gain fields: zero it, then set struct_size to its sizeof.
 * A path is UTF-8 on Windows, and elsewhere the bytes that the system takes.
 * Any number of threads may use one tensor, plan or file at once, as long as none of them writes to it. */
#ifndef NYBBLE_NYBBLE_H
#define NYBBLE_NYBBLE_H

/* NOLINTBEGIN(modernize-*,readability-identifier-naming): this header is C. */
#include <stddef.h>
#include <stdint.h>

#define NYB_VERSION "0.2.0"

#if !defined(NYB_API) && defined(_WIN32)
#define NYB_API /* calls into a DLL need no mark, and the DLL's own build defines this to export them */
#elif !defined(NYB_API)
#define NYB_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors and the library ---- */

typedef int32_t nyb_status;
enum {
  NYB_OK = 0,
  NYB_ERROR_VALUE = 1,    /* a wrong shape, name, size or number; a malformed file */
  NYB_ERROR_TYPE = 2,     /* an array of an element type that the call does not take */
  NYB_ERROR_INDEX = 3,    /* an id or index out of range */
  NYB_ERROR_IO = 4,       /* the operating system refused; errno holds its reason */
  NYB_ERROR_MEMORY = 5,   /* an allocation failed */
  NYB_ERROR_INTERNAL = 6, /* a fault in nybble */
  NYB_ERROR_DEVICE = 7,   /* a device, its driver or its back end is missing, or has failed */
  NYB_ERROR_STOPPED = 8   /* the caller's should_stop said so */
};

/* The message of this thread's last failed call, valid until its next one. */
NYB_API const char* nyb_last_error(void);
NYB_API const char* nyb_version(void);
/* Names the instruction set in use, which is the best that the processor runs and NYBBLE_ISA allows. */
NYB_API nyb_status nyb_instruction_set(const char** name);

/* ---- Threads ---- */

/* The built-in pool's size: by default NYBBLE_NUM_THREADS, or the cores that the affinity mask and CPU quota allow. */
NYB_API nyb_status nyb_set_num_threads(int32_t count);
NYB_API nyb_status nyb_get_num_threads(int32_t* count);

typedef void (*nyb_task)(void* task_context, int32_t index);

/* The caller's threads and stream. Wherever a call takes these, NULL stands for the built-in pool and the default
 * stream. */
typedef struct nyb_threads {
  size_t struct_size;
  int32_t count; /* how many tasks can run at once; 0, with no parallel_for, stands for the built-in pool */
  /* Calls task(task_context, i) once for each i below `tasks`, in any order and on any threads, and returns when
   * all have returned. Tasks never wait for one another, and use up to 96 KiB of stack. */
  void (*parallel_for)(void* context, int32_t tasks, nyb_task task, void* task_context);
  void* context;
  void* stream; /* a cudaStream_t, an in-order cl_command_queue or an aclrtStream; the CPU ignores it */
} nyb_threads;

/* The highest rates that a set of threads can reach with the instruction set in use. */
typedef struct nyb_ceilings {
  size_t struct_size;
  double read_bytes_per_second; /* from main memory, which bounds a product of one row */
  double int8_ops_per_second;   /* a multiply and an add count as two; this bounds a product of many rows */
} nyb_ceilings;

/* The measurement takes about a second and 512 MiB. */
NYB_API nyb_status nyb_measure_ceilings(const nyb_threads* threads, nyb_ceilings* ceilings);

/* ---- Devices ----
 * An operation runs where its weights are, or else its input. With every operand on a device, it is queued on the
 * stream and does not wait. What it then finds wrong in the data (an id, group sizes, a value, an overflow) is reported
 * by the next call that waits for the device. A one-call operation also takes arrays on the CPU beside weights on a
 * device: it copies them, and waits. */

typedef int32_t nyb_device;
/* A device's number is its kind plus its index, such as NYB_CUDA + 1. */
enum { NYB_CPU = 0, NYB_CUDA = 256, NYB_OPENCL = 512, NYB_ASCEND = 768 };

/* These list the usable devices, starting with the CPU. The count is 0 if there is no memory to list them. */
NYB_API size_t nyb_device_count(void);
NYB_API nyb_status nyb_device_at(size_t index, nyb_device* device);
/* The name is "cpu", or else "cuda", "opencl" or "ascend" with an optional index such as ":1". The error for a device
 * that cannot be used says what is missing. */
NYB_API nyb_status nyb_device_from_name(const char* name, nyb_device* device);
/* The name lives as long as the library. */
NYB_API nyb_status nyb_device_name(nyb_device device, const char** name);
/* Waits for all the work on a device, and reports the first thing that it found wrong. */
NYB_API nyb_status nyb_synchronize(nyb_device device);

/* Memory on a device, aligned to at least 64 bytes, for callers with no allocator of their own. Without `threads`, any
 * stream may use it, and destroying it waits for the device. With them, it is taken and given back in the order of
 * their stream, which must outlive it, and only on Ascend does that wait. */
typedef struct nyb_buffer nyb_buffer;

NYB_API nyb_status nyb_buffer_create(nyb_device device, size_t bytes, const nyb_threads* threads, nyb_buffer** buffer);
NYB_API void* nyb_buffer_data(const nyb_buffer* buffer);
NYB_API void nyb_buffer_destroy(nyb_buffer* buffer);

/* OpenCL has no pointers, so each of its buffers has an address that only nybble can follow. Add offsets to it as to
 * any other. These two take the caller's own objects, and retain them. */

/* Gives a device for a cl_context and one of its cl_device_id. The same pair gives the same device again. */
NYB_API nyb_status nyb_device_from_opencl(void* context, void* device_id, nyb_device* device);
/* Wraps a cl_mem of that device's context. Usually `memory` is a buffer and `table` is NULL. For a tensor with
 * NYB_STORAGE_IMAGE, `memory` is the image (CL_RGBA, CL_SIGNED_INT32) and `table` is a buffer with its f32 table. */
NYB_API nyb_status nyb_buffer_from_opencl(nyb_device device, void* memory, void* table, nyb_buffer** buffer);

/* ---- Formats ---- */

/* Element types and formats. Below 256 they are numbered as in GGUF, whose other numbers are valid too: such tensors
 * can be listed, wrapped and copied. nyb_device_computes_on says whether they can be computed on. */
typedef int32_t nyb_format;
enum {
  NYB_F32 = 0,
  NYB_F16 = 1,
  NYB_Q4_0 = 2,
  NYB_Q4_1 = 3,
  NYB_Q5_0 = 6,
  NYB_Q5_1 = 7,
  NYB_Q8_0 = 8,
  NYB_Q2_K = 10,
  NYB_Q3_K = 11,
  NYB_Q4_K = 12,
  NYB_Q5_K = 13,
  NYB_Q6_K = 14,
  NYB_IQ2_XXS = 16,
  NYB_IQ2_XS = 17,
  NYB_IQ3_XXS = 18,
  NYB_IQ1_S = 19,
  NYB_IQ4_NL = 20,
  NYB_IQ3_S = 21,
  NYB_IQ2_S = 22,
  NYB_IQ4_XS = 23,
  NYB_I8 = 24,
  NYB_I16 = 25,
  NYB_I32 = 26,
  NYB_I64 = 27,
  NYB_F64 = 28,
  NYB_IQ1_M = 29,
  NYB_BF16 = 30,
  NYB_TQ1_0 = 34,
  NYB_TQ2_0 = 35,
  NYB_MXFP4 = 39,
  NYB_NVFP4 = 40,
  NYB_Q1_0 = 41,
  NYB_Q2_0 = 42,
  NYB_F8_E4M3 = 43,
  NYB_BOOL = 256, /* one byte; true unless 0 */
  NYB_INT4 = 257,
  NYB_INT8 = 258,
  NYB_QUINT8 = 259,
  NYB_QINT8 = 260,
  NYB_QUINT4 = 261,
  NYB_QINT4 = 262,
  NYB_QINT32 = 263
};

typedef int32_t nyb_family;
enum {
  NYB_FAMILY_PLAIN = 0,     /* numbers */
  NYB_FAMILY_BLOCKS = 1,    /* GGUF's quantized formats */
  NYB_FAMILY_GROUPS = 2,    /* code * scale + offset, with an f32 scale and offset for each group along K */
  NYB_FAMILY_PER_TENSOR = 3 /* (code - zero_point) * scale */
};

typedef struct nyb_format_info {
  size_t struct_size;
  const char* name;
  int32_t block_size;  /* elements; K must be a multiple */
  int32_t block_bytes; /* 0 for groups and per-tensor types: ask nyb_tensor_bytes */
  int32_t computable;  /* whether it can be quantized, dequantized, gathered and multiplied */
  nyb_family family;
  int32_t in_gguf;
  uint32_t layouts;   /* bit i is set if it has nyb_layout i on the CPU */
  int32_t group_size; /* the elements of a block format that share a scale; 1 for f8_e4m3; otherwise 0 */
  int32_t reserved;
} nyb_format_info;

NYB_API size_t nyb_format_count(void);
NYB_API nyb_status nyb_format_at(size_t index, nyb_format* format);
/* Letter case is ignored. */
NYB_API nyb_status nyb_format_from_name(const char* name, nyb_format* format);
NYB_API nyb_status nyb_format_describe(nyb_format format, nyb_format_info* info);

/* ---- Arrays: plain numbers in the caller's memory ---- */

enum { NYB_MAX_ARRAY_RANK = 8, NYB_MAX_TENSOR_RANK = 4 };

typedef struct nyb_array {
  size_t struct_size;
  void* data;      /* the element at index 0; written only where the array is an output */
  nyb_format type; /* NYB_F32, NYB_F16 or NYB_BF16 unless the call says otherwise; NYB_I32 or NYB_I64 for ids */
  int32_t rank;
  int64_t shape[NYB_MAX_ARRAY_RANK];
  int64_t strides_bytes[NYB_MAX_ARRAY_RANK]; /* may be negative, or zero in an input */
  nyb_device device;                         /* the CPU takes any alignment, and any other device that of an element */
  int32_t reserved;                          /* 0 */
} nyb_array;

/* Describes contiguous row-major data on the CPU. Set array->struct_size first. */
NYB_API nyb_status nyb_array_dense(const void* data, nyb_format type, int32_t rank, const int64_t* shape,
                                   nyb_array* array);

/* Copies between the CPU and a device, and waits for the device. Shapes and types must agree, and a target on the
 * device must be contiguous. */
NYB_API nyb_status nyb_array_transfer(const nyb_array* source, const nyb_array* target, const nyb_threads* threads);

/* ---- Tensors: weights in a format and a layout ---- */

typedef int32_t nyb_layout;
enum {
  NYB_LAYOUT_ROWS = 0,   /* row after row; for a GGUF type, as in the file */
  NYB_LAYOUT_PACKED = 1, /* the fastest for matmul; private to one build and device, so never to be stored */
  NYB_LAYOUT_PLANAR = 2, /* Q4_0 as Ascend kernels keep it: all the codes, then all the scales */
  NYB_LAYOUT_X8 = 3,     /* Q4_Kx8; N must be a multiple of 8 */
  NYB_LAYOUT_TILES = 4   /* int4 and int8 in MNN's tiles, each matrix followed by its table in f32 */
};

typedef int32_t nyb_storage;
enum {
  NYB_STORAGE_BUFFER = 0,
  NYB_STORAGE_IMAGE = 1 /* on OpenCL, for one matrix in the tiles layout: its tiles are a 2-D image */
};

/* Bit i is set if the format has nyb_layout i on the device. */
NYB_API nyb_status nyb_device_layouts(nyb_device device, nyb_format format, uint32_t* layouts);
/* Gives 1 if the device can dequantize, gather and multiply the format, even one that nothing quantizes to. */
NYB_API nyb_status nyb_device_computes_on(nyb_device device, nyb_format format, int32_t* computes);

/* Says all about a tensor but where its memory is. A field that the format has no use for must be 0. */
typedef struct nyb_tensor_desc {
  size_t struct_size;
  nyb_format format;
  nyb_layout layout;
  int32_t rank;
  int32_t asymmetric; /* groups: 1 if each has an offset */
  int64_t shape[NYB_MAX_TENSOR_RANK];
  int64_t group_size; /* groups: any length, which need not divide K; 0 stands for 128 */
  float scale;        /* per-tensor types: positive and finite */
  int32_t zero_point; /* quint8 and quint4: a code. Asymmetric int4 may have -8, for offsets that go with codes + 8. */
  nyb_device device;
  nyb_storage storage;
} nyb_tensor_desc;

typedef struct nyb_tensor nyb_tensor;

/* Gives the size of the memory that such a tensor takes. */
NYB_API nyb_status nyb_tensor_bytes(const nyb_tensor_desc* desc, size_t* bytes);
/* Makes a tensor in memory of its own, to be filled by nyb_quantize or nyb_tensor_copy. */
NYB_API nyb_status nyb_tensor_create(const nyb_tensor_desc* desc, nyb_tensor** tensor);
/* Makes a tensor that decodes to zeros. From 2 MiB up, memory is taken only as it is first written. */
NYB_API nyb_status nyb_tensor_zeros(const nyb_tensor_desc* desc, const nyb_threads* threads, nyb_tensor** tensor);
/* These make a tensor, writable or read-only, over the first nyb_tensor_bytes() of memory that must outlive it.
 * Alignment to 64 is the fastest. The CPU takes any; a device needs 16 for packed and tiles, or a number's size. */
NYB_API nyb_status nyb_tensor_wrap(const nyb_tensor_desc* desc, void* data, size_t bytes, nyb_tensor** tensor);
NYB_API nyb_status nyb_tensor_wrap_const(const nyb_tensor_desc* desc, const void* data, size_t bytes,
                                         nyb_tensor** tensor);
/* Makes a read-only tensor over floats at any strides. Only if they are contiguous has it views and nyb_tensor_data. */
NYB_API nyb_status nyb_tensor_wrap_array(const nyb_array* values, nyb_tensor** tensor);
/* Like every destroy and close function, this accepts NULL. */
NYB_API void nyb_tensor_destroy(nyb_tensor* tensor);
NYB_API nyb_status nyb_tensor_describe(const nyb_tensor* tensor, nyb_tensor_desc* desc);
NYB_API nyb_status nyb_tensor_data(const nyb_tensor* tensor, const void** data, size_t* bytes);

/* These make views along the first axis, and the second drops that axis. A view shares the tensor's memory, and keeps
 * it alive unless it is the caller's. One that would cut through rows that the layout interleaves is refused. */
NYB_API nyb_status nyb_tensor_slice(const nyb_tensor* tensor, int64_t first, int64_t count, nyb_tensor** view);
NYB_API nyb_status nyb_tensor_index(const nyb_tensor* tensor, int64_t index, nyb_tensor** view);

/* The next three copy without loss. Sources and target may differ in layout and device, and must agree in format,
 * groups, scale and zero point. A plain copy within one device is queued on the stream. The other copies, and the
 * exchanges with arrays below, pass through the CPU and wait for the device. */
NYB_API nyb_status nyb_tensor_copy(const nyb_tensor* source, nyb_tensor* target, const nyb_threads* threads);
/* target[i] = source[indices[i]], where -1 is the last. */
NYB_API nyb_status nyb_tensor_take(const nyb_tensor* source, const nyb_array* indices, nyb_tensor* target,
                                   const nyb_threads* threads);
/* Joins along the first axis, or stacks if the target has one axis more. */
NYB_API nyb_status nyb_tensor_join(const nyb_tensor* const* sources, size_t count, nyb_tensor* target,
                                   const nyb_threads* threads);

/* int4 and int8 as arrays: a weight is codes * scale + offset. `codes` is NYB_I8 of the tensor's shape, and the others
 * are [..., N, groups]. `offset` is NULL for a symmetric tensor, and only then. */
NYB_API nyb_status nyb_from_affine(const nyb_array* codes, const nyb_array* scale, const nyb_array* offset,
                                   nyb_tensor* target, const nyb_threads* threads);
NYB_API nyb_status nyb_to_affine(const nyb_tensor* tensor, const nyb_array* codes, const nyb_array* scale,
                                 const nyb_array* offset, const nyb_threads* threads);

/* A matrix of int4 or int8 as MNN keeps it: `tiles` is contiguous NYB_I8, and `table` is NYB_F32 or NYB_F16, multiplied
 * by `coef`. Both have one axis. The target of asymmetric int4 has the zero point -8, so that nothing is rounded. */
NYB_API nyb_status nyb_mnn_sizes(const nyb_tensor_desc* desc, int64_t* tile_bytes, int64_t* table_entries);
NYB_API nyb_status nyb_from_mnn(const nyb_array* tiles, const nyb_array* table, float coef, nyb_tensor* target,
                                const nyb_threads* threads);
NYB_API nyb_status nyb_to_mnn(const nyb_tensor* tensor, const nyb_array* tiles, const nyb_array* table,
                              const nyb_threads* threads, float* coef);

/* ---- Operations in one call ----
 * An output has exactly the result's shape and overlaps no input. A refused call writes nothing. */

typedef int32_t nyb_method;
enum { NYB_METHOD_FAST = 0, NYB_METHOD_BEST = 1 /* searches for the least squared error */ };

typedef struct nyb_quantize_options {
  size_t struct_size;
  nyb_method method;
  int32_t reserved; /* 0 */
  /* NULL, or the weight of each column's squared error: [K], or [G, K] for G matrices. Either method then searches. */
  const nyb_array* importance;
  /* Both NULL, or for a matrix of a block format in rows, with `best`: columns are quantized in `order` [K], which
   * keeps each block and group together (in IQ1 to IQ3, each 8 columns too), and each makes up for the errors before
   * it. `feedback` is a dense, lower triangular f32 F [K, K]. With a row's errors e in that order, |F e| is what is
   * kept small. */
  const nyb_array* feedback;
  const nyb_array* order;
  /* NULL, or asked often by all of the CPU's threads at once. Any answer but 0 leaves `target` half done. */
  int32_t (*should_stop)(void* stop_context);
  void* stop_context;
} nyb_quantize_options;

enum { NYB_CHOOSE_SCALE = 1, NYB_CHOOSE_ZERO_POINT = 2 };

/* For a per-tensor type: sets those of desc's fields that `which` names, so that the codes span `values` and zero. */
NYB_API nyb_status nyb_choose_scale(const nyb_array* values, int32_t which, const nyb_threads* threads,
                                    nyb_tensor_desc* desc);

/* Fills `target`, in any layout, from `values` of the same shape; `options` may be NULL. A value that is not finite or
 * is too large for the format is an error that names its index, and leaves `target` partly written. The per-tensor
 * types saturate instead, and give NaN the lowest code. */
NYB_API nyb_status nyb_quantize(const nyb_array* values, nyb_tensor* target, const nyb_quantize_options* options,
                                const nyb_threads* threads);
NYB_API nyb_status nyb_dequantize(const nyb_tensor* tensor, const nyb_array* out, const nyb_threads* threads);
/* Gives the root mean square of (tensor - values) divided by that of values, or 0 if the two are equal. */
NYB_API nyb_status nyb_relative_error(const nyb_tensor* tensor, const nyb_array* values, const nyb_threads* threads,
                                      double* error);

typedef int32_t nyb_activations;
enum {
  NYB_ACTIVATIONS_AUTO = 0,  /* for quantized weights on the CPU, int8 or int16 as each part of a row needs; or float */
  NYB_ACTIVATIONS_INT8 = 1,  /* the fastest on the CPU; a device takes x as given for this and the next */
  NYB_ACTIVATIONS_INT16 = 2, /* for models with outlier channels */
  NYB_ACTIVATIONS_FLOAT = 3, /* x as given */
  NYB_ACTIVATIONS_EXACT = 4  /* x is a per-tensor tensor, as in nyb_exact_matmul */
};

/* out[..., N] = x[..., K] times the transposed weights[N, K], plus bias[N] unless it is NULL. On the CPU, a row of the
 * output has the same bits at any batch size, thread count, layout and instruction set. */
NYB_API nyb_status nyb_matmul(const nyb_array* x, const nyb_tensor* weights, const nyb_array* bias,
                              nyb_activations activations, const nyb_array* out, const nyb_threads* threads);

/* Adds that product to what `out` holds. The sum is taken in f32, and rounded once to out's type. */
NYB_API nyb_status nyb_matmul_accumulate(const nyb_array* x, const nyb_tensor* weights, const nyb_array* bias,
                                         nyb_activations activations, const nyb_array* out, const nyb_threads* threads);

/* Multiplies one x by each of `count` weights, of any formats, into its own output and with the bits of nyb_matmul.
 * `biases`, or any of its entries, may be NULL. */
NYB_API nyb_status nyb_joint_matmul(const nyb_array* x, const nyb_tensor* const* weights, size_t count,
                                    const nyb_array* const* biases, nyb_activations activations,
                                    const nyb_array* const* outs, const nyb_threads* threads);

/* Multiplies two tensors of 4 or 8-bit per-tensor types in integers. `bias` is NYB_I32. An NYB_I32 output holds
 * qint32 codes, whose scale is the f32 product of the two scales; a float output holds their values. A sum that an
 * NYB_I32 output cannot hold is an error, which leaves it partly written. */
NYB_API nyb_status nyb_exact_matmul(const nyb_tensor* x, const nyb_tensor* weights, const nyb_array* bias,
                                    const nyb_array* out, const nyb_threads* threads);

typedef int32_t nyb_grouping;
enum {
  NYB_GROUP_SIZES = 0, /* each group's row count */
  NYB_GROUP_ENDS = 1   /* their running sums */
};

/* x[M, K] has its rows sorted by group, and those of group g meet weights[g] of [G, N, K] and bias[g] of [G, N].
 * groups[G] covers all M rows; a group may be empty. Each row of out[M, N] has the bits that nyb_matmul gives it. */
NYB_API nyb_status nyb_grouped_matmul(const nyb_array* x, const nyb_tensor* weights, const nyb_array* groups,
                                      nyb_grouping grouping, const nyb_array* bias, nyb_activations activations,
                                      const nyb_array* out, const nyb_threads* threads);

/* Says what happens for an id below 0, or past the last row or expert. */
typedef int32_t nyb_out_of_range;
enum {
  NYB_OUT_OF_RANGE_ERROR = 0,
  NYB_OUT_OF_RANGE_ZERO = 1, /* its output row is zeros */
  NYB_OUT_OF_RANGE_SKIP = 2  /* its output row is left as it was */
};

/* out[..., K] = the dequantized rows ids[...] of weights[N, K]. */
NYB_API nyb_status nyb_gather(const nyb_tensor* weights, const nyb_array* ids, nyb_out_of_range out_of_range,
                              const nyb_array* out, const nyb_threads* threads);

/* out[M, A, N], where out[m, a] is x[m] of [M, K], or x[m, a] of [M, A, K], through expert ids[m, a] of
 * weights[G, N, K] and bias[G, N]. M may be several axes. */
NYB_API nyb_status nyb_expert_matmul(const nyb_array* x, const nyb_tensor* weights, const nyb_array* ids,
                                     nyb_out_of_range out_of_range, const nyb_array* bias, nyb_activations activations,
                                     const nyb_array* out, const nyb_threads* threads);

/* The function that an MLP applies to its gate. Each is nybble's own, and has the same bits everywhere. */
typedef int32_t nyb_gating;
enum { NYB_GATING_SILU = 0, NYB_GATING_GELU = 1, NYB_GATING_GELU_TANH = 2, NYB_GATING_RELU = 3 };

/* out[..., N] = down(gating(gate(x)) * up(x)) for x[..., K], gate[H, K], up[H, K] and down[N, H], of any formats and
 * layouts. If `up` is NULL, `gate` is [2 H, K], with up's rows after its own. OpenCL and Ascend have no MLPs. */
NYB_API nyb_status nyb_gated_mlp(const nyb_array* x, const nyb_tensor* gate, const nyb_tensor* up,
                                 const nyb_tensor* down, nyb_gating gating, nyb_activations activations,
                                 const nyb_array* out, const nyb_threads* threads);

enum { NYB_MAX_EXPERTS_PER_TOKEN = 1024 };

/* The same for stacks of G experts: out[m] is the sum of expert_weights[m, a] times what expert ids[m, a] makes of
 * x[m], added in order of a. M may be several axes. Unless it is an error, an id out of range adds nothing. */
NYB_API nyb_status nyb_expert_mlp(const nyb_array* x, const nyb_tensor* gate, const nyb_tensor* up,
                                  const nyb_tensor* down, const nyb_array* ids, const nyb_array* expert_weights,
                                  nyb_out_of_range out_of_range, nyb_gating gating, nyb_activations activations,
                                  const nyb_array* out, const nyb_threads* threads);

typedef int32_t nyb_unary_op;
enum {
  NYB_SQRT = 0,
  NYB_RSQRT = 1,
  NYB_LOG = 2,
  NYB_RECIPROCAL = 3,
  NYB_RELU = 4,       /* also on NYB_I32 */
  NYB_LOGICAL_NOT = 5 /* on NYB_BOOL alone */
};

/* Floats are computed in f32 and rounded once to out's type. `out` may be x itself. */
NYB_API nyb_status nyb_unary(nyb_unary_op op, const nyb_array* x, const nyb_array* out, const nyb_threads* threads);

/* ---- Plan, workspace, run: the same operations, with no allocation in a run ----
 * A plan serves any weights of one description and any input of one row count. `max_threads` sizes its workspace;
 * 0 means the built-in pool, whose threads are then started while planning. */

typedef struct nyb_plan nyb_plan;

typedef struct nyb_operands {
  size_t struct_size;
  const nyb_tensor* weights;
  const nyb_array* input; /* x, or ids */
  const nyb_array* bias;  /* or NULL */
  const nyb_array* out;
  void* workspace; /* on the weights' device; any alignment and contents; concurrent runs need one each */
  size_t workspace_bytes;
  const nyb_tensor* exact_input; /* x in place of `input`, for NYB_ACTIVATIONS_EXACT */
  const nyb_array* groups;       /* sizes, ends or expert ids, which may change from run to run */
  /* For a list, each product's weights, input, bias and out, in place of those above. The entries of a joint product
   * have no input, and all take the one above. */
  const struct nyb_operands* const* list;
  size_t list_size;
  /* 1 adds a product or an MLP to what `out` holds, on the CPU or CUDA. Above a list, it holds for every entry. */
  int32_t accumulate;
  int32_t reserved; /* 0 */
  /* For an MLP, whose `weights` are down and whose `groups` are its expert ids. */
  const nyb_tensor* gate;
  const nyb_tensor* up;
  const nyb_array* expert_weights;
} nyb_operands;

NYB_API nyb_status nyb_plan_matmul(const nyb_tensor_desc* weights, int64_t rows, nyb_activations activations,
                                   int32_t max_threads, nyb_plan** plan);
NYB_API nyb_status nyb_plan_gather(const nyb_tensor_desc* weights, int64_t ids, nyb_out_of_range out_of_range,
                                   int32_t max_threads, nyb_plan** plan);
NYB_API nyb_status nyb_plan_grouped_matmul(const nyb_tensor_desc* weights, int64_t rows, nyb_grouping grouping,
                                           nyb_activations activations, int32_t max_threads, nyb_plan** plan);
/* `ids` counts the expert ids, M * A. */
NYB_API nyb_status nyb_plan_expert_matmul(const nyb_tensor_desc* weights, int64_t ids, nyb_out_of_range out_of_range,
                                          nyb_activations activations, int32_t max_threads, nyb_plan** plan);
enum { NYB_MAX_LIST = 1024 };
/* Plans independent products of any shapes and formats, and balances them together. `rows` counts all their rows. */
NYB_API nyb_status nyb_plan_matmul_list(const nyb_tensor_desc* const* weights, size_t count, int64_t rows,
                                        nyb_activations activations, int32_t max_threads, nyb_plan** plan);
/* `rows` counts those of x. */
NYB_API nyb_status nyb_plan_joint_matmul(const nyb_tensor_desc* const* weights, size_t count, int64_t rows,
                                         nyb_activations activations, int32_t max_threads, nyb_plan** plan);
NYB_API nyb_status nyb_plan_gated_mlp(const nyb_tensor_desc* gate, const nyb_tensor_desc* up,
                                      const nyb_tensor_desc* down, int64_t rows, nyb_gating gating,
                                      nyb_activations activations, int32_t max_threads, nyb_plan** plan);
NYB_API nyb_status nyb_plan_expert_mlp(const nyb_tensor_desc* gate, const nyb_tensor_desc* up,
                                       const nyb_tensor_desc* down, int64_t rows, int64_t experts_per_token,
                                       nyb_out_of_range out_of_range, nyb_gating gating, nyb_activations activations,
                                       int32_t max_threads, nyb_plan** plan);
NYB_API void nyb_plan_destroy(nyb_plan* plan);
NYB_API size_t nyb_plan_workspace_bytes(const nyb_plan* plan);
/* Every operand is on the weights' device. There a run neither allocates nor waits, so a CUDA graph can capture it. */
NYB_API nyb_status nyb_run(const nyb_plan* plan, const nyb_operands* operands, const nyb_threads* threads);
/* Runs as a one-call operation does: it allocates its own workspace, and takes arrays on the CPU too. */
NYB_API nyb_status nyb_run_once(const nyb_plan* plan, const nyb_operands* operands, const nyb_threads* threads);

/* For threads that already run, on the CPU: for each phase in turn, thread `share` of `shares` calls nyb_run_share with
 * the same operands, and all wait for one another before the next phase. */
NYB_API int64_t nyb_plan_phases(const nyb_plan* plan);
NYB_API nyb_status nyb_run_share(const nyb_plan* plan, const nyb_operands* operands, int64_t phase, int32_t share,
                                 int32_t shares);

/* ---- Kernels ----
 * Each device has a table of named product kernels, from which a plan picks. The names are for reports and benchmarks,
 * and may change from release to release. */

typedef struct nyb_kernel_info {
  size_t struct_size;
  const char* name;     /* unique on its device; like `purpose`, it lives as long as the library */
  const char* purpose;  /* a short phrase that says when a plan picks it */
  int32_t tile_rows;    /* it computes the sums of this many rows of x at once, */
  int32_t tile_outputs; /* for this many outputs */
} nyb_kernel_info;

NYB_API nyb_status nyb_kernel_count(nyb_device device, size_t* count);
NYB_API nyb_status nyb_kernel_at(nyb_device device, size_t index, nyb_kernel_info* info);
/* The kernel that the plan uses for an x of `input_type`, which in an exact product is a per-tensor format. Groups,
 * experts and lists may use several, and this is the one for a typical matrix, or for an MLP's gate. A gather or an
 * empty list is refused. */
NYB_API nyb_status nyb_plan_kernel(const nyb_plan* plan, nyb_format input_type, nyb_kernel_info* info);

/* ---- GGUF files ---- */

typedef int32_t nyb_value_type;
enum {
  NYB_VALUE_U8 = 0,
  NYB_VALUE_I8 = 1,
  NYB_VALUE_U16 = 2,
  NYB_VALUE_I16 = 3,
  NYB_VALUE_U32 = 4,
  NYB_VALUE_I32 = 5,
  NYB_VALUE_F32 = 6,
  NYB_VALUE_BOOL = 7, /* one byte */
  NYB_VALUE_STRING = 8,
  NYB_VALUE_U64 = 10,
  NYB_VALUE_I64 = 11,
  NYB_VALUE_F64 = 12
};

/* Bytes with no terminator: UTF-8, if the file's writer kept to the format. */
typedef struct nyb_string {
  const char* data;
  size_t size;
} nyb_string;

/* A key and its value. */
typedef struct nyb_metadata {
  size_t struct_size;
  nyb_string key;
  nyb_value_type type; /* of the value, or of an array's elements */
  int32_t is_array;
  size_t count;     /* 1 unless an array */
  const void* data; /* `count` numbers at any alignment, or `count` nyb_string */
} nyb_metadata;

typedef struct nyb_gguf nyb_gguf;

/* Maps and checks a file. Given one shard of a split model, opens them all as one set of tensors.
 * Strings and values point into the file and live until it is closed. Tensors outlive it. */
NYB_API nyb_status nyb_gguf_open(const char* path, nyb_gguf** file);
NYB_API void nyb_gguf_close(nyb_gguf* file);
NYB_API size_t nyb_gguf_shard_count(const nyb_gguf* file);
NYB_API nyb_status nyb_gguf_shard_path(const nyb_gguf* file, size_t index, const char** path);
NYB_API size_t nyb_gguf_metadata_count(const nyb_gguf* file);
NYB_API nyb_status nyb_gguf_metadata(const nyb_gguf* file, size_t index, nyb_metadata* entry);
NYB_API size_t nyb_gguf_tensor_count(const nyb_gguf* file);
NYB_API nyb_status nyb_gguf_tensor_info(const nyb_gguf* file, size_t index, nyb_string* name, nyb_tensor_desc* desc);

/* A file may have types that this version does not know. Such a tensor is listed, and nyb_gguf_tensor refuses it. The
 * format in its description is the file's number, or -1 if that is the number of one of nybble's own formats. */
typedef struct nyb_stored_tensor {
  size_t struct_size;
  uint32_t type; /* the number in the file */
  int32_t known;
  int64_t bytes; /* for an unknown type, all that lies before the next tensor or the file's end */
} nyb_stored_tensor;

NYB_API nyb_status nyb_gguf_tensor_stored(const nyb_gguf* file, size_t index, nyb_stored_tensor* stored);
NYB_API nyb_status nyb_gguf_find_tensor(const nyb_gguf* file, const char* name, size_t* index);
/* Makes a read-only tensor over the mapping. Its pages stop counting as resident once it is copied or destroyed. */
NYB_API nyb_status nyb_gguf_tensor(const nyb_gguf* file, size_t index, nyb_tensor** tensor);

/* Writes a file as a stream: add the metadata and declare the tensors, write the tensors in that order, commit.
 * Only the commit touches `path`, and it replaces it atomically. Destroying the writer earlier leaves no trace. */
typedef struct nyb_gguf_writer nyb_gguf_writer;

NYB_API nyb_status nyb_gguf_writer_create(const char* path, nyb_gguf_writer** writer);
NYB_API nyb_status nyb_gguf_writer_add_metadata(nyb_gguf_writer* writer, const nyb_metadata* entry);
NYB_API nyb_status nyb_gguf_writer_declare(nyb_gguf_writer* writer, nyb_string name, const nyb_tensor_desc* desc);
NYB_API nyb_status nyb_gguf_writer_write(nyb_gguf_writer* writer, const nyb_tensor* tensor);
NYB_API nyb_status nyb_gguf_writer_commit(nyb_gguf_writer* writer);
NYB_API void nyb_gguf_writer_destroy(nyb_gguf_writer* writer);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,readability-identifier-naming) */

#endif
