/* The model conv, compiled by Stepwell for cpu:x86-64-v2. Sizes and alignments are in bytes. */

#ifndef STEPWELL_BUNDLE_conv_H
#define STEPWELL_BUNDLE_conv_H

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
#define CONV_INPUT_COUNT 1

/* float32[1, 16, 24, 24] */
#define CONV_INDEX_OF_INPUT_x 0
#define CONV_INPUT_0_RANK 4
#define CONV_INPUT_0_SHAPE {1, 16, 24, 24}
#define CONV_INPUT_0_SIZE 36864u
#define CONV_INPUT_0_ALIGNMENT 4u

#define CONV_OUTPUT_COUNT 1

/* float32[1, 16, 24, 24] */
#define CONV_INDEX_OF_OUTPUT_y 0
#define CONV_OUTPUT_0_RANK 4
#define CONV_OUTPUT_0_SHAPE {1, 16, 24, 24}
#define CONV_OUTPUT_0_SIZE 36864u
#define CONV_OUTPUT_0_ALIGNMENT 4u

#define CONV_WEIGHTS_SIZE 65664u /* of conv.weights */
#define CONV_ALIGNMENT 64u /* of weights and scratch */

#ifdef __cplusplus
extern "C" {
#endif

/* What the macros say, as a table. */
extern const stepwell_model_t conv_info;

/* Any status in words. It is never null, and is not to be freed. */
const char *conv_status_text(int status);

/* Whether these bytes are an intact conv.weights. It reads them all, which a run does not do. */
int conv_check_weights(const void *weights, size_t size);

/* Whether this CPU can run the model. conv_run and conv_pool_create ask that too. */
int conv_check_cpu(void);

/* A pool of 1 to 1024 threads, of which the caller of conv_run is one. Results do not depend
   on their number. Destroy a pool only when no run is using it; null is ignored. */
#define CONV_THREADS 2 /* how many the kernels were cut up for */
typedef struct conv_pool conv_pool;
int conv_pool_create(int threads, conv_pool **pool);
void conv_pool_destroy(conv_pool *pool);

/* The scratch of one run with a pool of that many threads. No pool counts as 1. */
#define CONV_SCRATCH_SIZE(threads) \
  (80128u + 41856u * (size_t)(threads) > 121984u \
       ? 80128u + 41856u * (size_t)(threads) : 121984u)
size_t conv_scratch_size(int threads);

/* Computes the outputs, and allocates nothing. `weights` holds conv.weights, and `pool` may be
   null. Only outputs and scratch are written, and they must overlap nothing else. Runs at the
   same time need their own outputs and scratch; they may share the rest. */
int conv_run(const void *weights, const void *const inputs[], void *const outputs[],
    void *scratch, conv_pool *pool);

#ifdef __cplusplus
}
#endif

#endif
