/* The model $name, compiled by Stepwell for $target. Sizes and alignments are in bytes. */

#ifndef STEPWELL_BUNDLE_${name}_H
#define STEPWELL_BUNDLE_${name}_H

#include <stddef.h>
#include <stdint.h>

#ifndef STEPWELL_FORMAT_1 /* what all bundles share */
#define STEPWELL_FORMAT_1

/* A status above 0 says that a node of the model met a bad value, such as an index. */
enum {
  STEPWELL_OK = $OK,
  STEPWELL_ERROR_ARGUMENT = $ERROR_ARGUMENT,  /* null, misaligned or out of range */
  STEPWELL_ERROR_PROCESSOR = $ERROR_PROCESSOR, /* the CPU or GPU lacks what the code needs */
  STEPWELL_ERROR_WEIGHTS = $ERROR_WEIGHTS,   /* truncated, altered, or another bundle's */
  STEPWELL_ERROR_RESOURCES = $ERROR_RESOURCES, /* no memory, or no threads */
  STEPWELL_ERROR_DRIVER = $ERROR_DRIVER  /* less the CUresult: -1002 is CUDA_ERROR_OUT_OF_MEMORY */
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

/* A SHAPE initialises an array. C has no empty ones, so a scalar's is {1}.$open_note */
$tensors
#define ${NAME}_WEIGHTS_SIZE ${weights_size}u /* of $name.weights */
#define ${NAME}_ALIGNMENT ${alignment}u /* of weights and scratch */

#ifdef __cplusplus
extern "C" {
#endif

/* What the macros say, as a table. */
extern const stepwell_model_t ${name}_info;

/* Any status in words. It is never null, and is not to be freed. */
const char *${name}_status_text(int status);

/* Whether these bytes are an intact $name.weights. It reads them all, which a run does not do. */
int ${name}_check_weights(const void *weights, size_t size);

$declarations
#ifdef __cplusplus
}
#endif

#endif
