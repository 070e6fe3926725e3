/* The model mixed, compiled by Stepwell for cuda:sm_80. Sizes and alignments are in bytes. */

#ifndef STEPWELL_BUNDLE_mixed_H
#define STEPWELL_BUNDLE_mixed_H

#include <stddef.h>
#include <stdint.h>

#ifndef STEPWELL_FORMAT_1 /* what all bundles share */
#define STEPWELL_FORMAT_1

/* A status above 0 says that a node of the model met a bad value, such as an index. */
enum {
  STEPWELL_OK = 0,
  STEPWELL_ERROR_ARGUMENT = -1,  /* null, misaligned or out of range */
  STEPWELL_ERROR_PROCESSOR = -2, /* the CPU or GPU lacks what the code needs */
  STEPWELL_ERROR_WEIGHTS = -3,   /* truncated, altered, or another bundle's */
  STEPWELL_ERROR_RESOURCES = -4, /* no memory, or no threads */
  STEPWELL_ERROR_DRIVER = -1000  /* less the CUresult: -1002 is CUDA_ERROR_OUT_OF_MEMORY */
};

/* Elements are contiguous, and the last axis varies fastest. */
typedef struct {
  const char *name;  /* as in the ONNX graph, in UTF-8 */
  const char *dtype; /* as in NumPy: "float32", "int64", "bool", ... */
  const int64_t *shape;
  size_t rank, element_size, size, alignment;
} stepwell_tensor_t;

typedef struct {
  const char *name, *target;
  const stepwell_tensor_t *inputs, *outputs;
  size_t input_count, output_count;
  size_t weights_size; /* of the file */
  size_t scratch_size; /* for a run with no pool */
  size_t alignment;    /* of weights and scratch */
  size_t threads;      /* how many the kernels were cut up for */
  size_t prepared_size, prepare_scratch_size; /* on a GPU, and otherwise 0 */
} stepwell_model_t;

#endif

/* A SHAPE initialises an array. C has no empty ones, so a scalar's is {1}. */
#define MIXED_INPUT_COUNT 2

/* float16[4, 8] */
#define MIXED_INDEX_OF_INPUT_x 0
#define MIXED_INPUT_0_RANK 2
#define MIXED_INPUT_0_SHAPE {4, 8}
#define MIXED_INPUT_0_SIZE 64u
#define MIXED_INPUT_0_ALIGNMENT 16u

/* float32[5] */
#define MIXED_INDEX_OF_INPUT_v 1
#define MIXED_INPUT_1_RANK 1
#define MIXED_INPUT_1_SHAPE {5}
#define MIXED_INPUT_1_SIZE 20u
#define MIXED_INPUT_1_ALIGNMENT 16u

#define MIXED_OUTPUT_COUNT 4

/* float16[4, 8] */
#define MIXED_INDEX_OF_OUTPUT_y 0
#define MIXED_OUTPUT_0_RANK 2
#define MIXED_OUTPUT_0_SHAPE {4, 8}
#define MIXED_OUTPUT_0_SIZE 64u
#define MIXED_OUTPUT_0_ALIGNMENT 16u

/* float32[5] */
#define MIXED_INDEX_OF_OUTPUT_reversed 1
#define MIXED_OUTPUT_1_RANK 1
#define MIXED_OUTPUT_1_SHAPE {5}
#define MIXED_OUTPUT_1_SIZE 20u
#define MIXED_OUTPUT_1_ALIGNMENT 16u

/* float32[0] */
#define MIXED_INDEX_OF_OUTPUT_exported 2
#define MIXED_OUTPUT_2_RANK 1
#define MIXED_OUTPUT_2_SHAPE {0}
#define MIXED_OUTPUT_2_SIZE 0u
#define MIXED_OUTPUT_2_ALIGNMENT 16u

/* float32[5] */
#define MIXED_INDEX_OF_OUTPUT_noisy 3
#define MIXED_OUTPUT_3_RANK 1
#define MIXED_OUTPUT_3_SHAPE {5}
#define MIXED_OUTPUT_3_SIZE 20u
#define MIXED_OUTPUT_3_ALIGNMENT 16u

#define MIXED_WEIGHTS_SIZE 320u /* of mixed.weights */
#define MIXED_ALIGNMENT 256u /* of weights and scratch */

#ifdef __cplusplus
extern "C" {
#endif

/* What the macros say, as a table. */
extern const stepwell_model_t mixed_info;

/* Any status in words. It is never null, and is not to be freed. */
const char *mixed_status_text(int status);

/* Whether these bytes are an intact mixed.weights. It reads them all, which a run does not do. */
int mixed_check_weights(const void *weights, size_t size);

/* These need a current context, the same for all. A stream is a CUstream or a cudaStream_t. */
struct CUstream_st;

/* Hands the library's PTX to the driver. Unload only when no run is under way; null is ignored. */
typedef struct mixed_kernels mixed_kernels;
int mixed_load(mixed_kernels **kernels);
void mixed_unload(mixed_kernels *kernels);

/* Turns `file`, which holds mixed.weights on the host, into the `weights` of a run on the device.
   It waits for the stream, so `file` and `scratch` may be freed when it returns. */
#define MIXED_PREPARED_SIZE 640u
#define MIXED_PREPARE_SCRATCH_SIZE 512u
int mixed_prepare(const void *file, void *weights, void *scratch,
    const mixed_kernels *kernels, struct CUstream_st *stream);

/* Puts a run on the stream, and allocates nothing. The two lists are on the host, and all other
   memory is on the device. Only outputs and scratch are written, and they must overlap nothing
   else. Runs at the same time need their own outputs and scratch. It waits for the stream only if
   the model has an index or an integer division to check. */
#define MIXED_SCRATCH_SIZE 256u
int mixed_run(const void *weights, const void *const inputs[], void *const outputs[],
    void *scratch, const mixed_kernels *kernels, struct CUstream_st *stream);

#ifdef __cplusplus
}
#endif

#endif
