/* Links the bundles `first` and `second`, which have one graph and different weights, and tries
   every promise of their headers. It is built with --wrap for each allocator. */

#define _DEFAULT_SOURCE 1
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "first/first.h"
#include "second/second.h"
#include "first/first.h"

#define ALIGNED __attribute__((aligned(FIRST_ALIGNMENT)))
enum { CALLERS = 3, THREADS = 3 };

static int allocations;
#define COUNTED(name, parameters, arguments) \
  void *__real_##name parameters;            \
  void *__wrap_##name parameters { return allocations++, __real_##name arguments; }
COUNTED(malloc, (size_t size), (size))
COUNTED(calloc, (size_t count, size_t size), (count, size))
COUNTED(aligned_alloc, (size_t alignment, size_t size), (alignment, size))

struct memory {
  char scratch[FIRST_SCRATCH_SIZE(THREADS)] ALIGNED;
  char y[FIRST_OUTPUT_0_SIZE] ALIGNED, z[FIRST_OUTPUT_1_SIZE] ALIGNED;
};

static char weights[FIRST_WEIGHTS_SIZE] ALIGNED, others[SECOND_WEIGHTS_SIZE] ALIGNED;
static float x[FIRST_INPUT_0_SIZE / sizeof(float)];
static int64_t indices[2] = {4, -2};
static const void *inputs[FIRST_INPUT_COUNT] = {x, indices};
static struct memory alone, shared[CALLERS];
static first_pool *pool;

static void read_file(const char *path, void *content, size_t size) {
  FILE *file = fopen(path, "rb");
  assert(file && fread(content, 1, size, file) == size && !fclose(file));
}

static int run(struct memory *own, first_pool *threads) {
  void *outputs[] = {own->y, own->z};
  return first_run(weights, inputs, outputs, own->scratch, threads);
}

static void *keep_running(void *argument) {
  struct memory *own = argument;
  for (int n = 0; n < 5; n++) {
    memset(own, 0xff, sizeof *own);
    assert(run(own, pool) == STEPWELL_OK && !memcmp(own->y, alone.y, sizeof alone.y));
  }
  return NULL;
}

static void try_the_table(void) {
  const int64_t shape[] = FIRST_OUTPUT_0_SHAPE;
  const stepwell_tensor_t *y = &first_info.outputs[FIRST_INDEX_OF_OUTPUT_y];
  const stepwell_tensor_t *i = &first_info.inputs[FIRST_INDEX_OF_INPUT_i];
  assert(!strcmp(first_info.name, "first") && !strcmp(second_info.name, "second"));
  assert(first_info.input_count == 2 && first_info.output_count == FIRST_OUTPUT_COUNT);
  assert(first_info.weights_size == sizeof weights && first_info.alignment == FIRST_ALIGNMENT);
  assert(first_info.scratch_size == FIRST_SCRATCH_SIZE(1) && first_info.threads == FIRST_THREADS);
  assert(y->rank == FIRST_OUTPUT_0_RANK && !memcmp(y->shape, shape, sizeof shape) && shape[3] == 12);
  assert(y->size == 16 * 12 * 12 * 4 && y->element_size == 4 && !strcmp(y->dtype, "float32"));
  assert(!strcmp(i->name, "i") && !strcmp(i->dtype, "int64") && i->alignment == 8);
  for (int n = 1; n < 100; n++) assert(first_scratch_size(n) == FIRST_SCRATCH_SIZE(n));
}

static void try_bad_calls(void) {
  void *outputs[] = {alone.y, alone.z}, *missing[] = {alone.y, NULL}, *odd[] = {alone.y + 1, alone.z};
  first_pool *none;
  assert(first_run(NULL, inputs, outputs, alone.scratch, NULL) == STEPWELL_ERROR_ARGUMENT);
  assert(first_run(weights, NULL, outputs, alone.scratch, NULL) == STEPWELL_ERROR_ARGUMENT);
  assert(first_run(weights, inputs, missing, alone.scratch, NULL) == STEPWELL_ERROR_ARGUMENT);
  assert(first_run(weights, inputs, odd, alone.scratch, NULL) == STEPWELL_ERROR_ARGUMENT);
  assert(first_run(weights, inputs, outputs, alone.scratch + 16, NULL) == STEPWELL_ERROR_ARGUMENT);
  assert(first_pool_create(0, &none) == STEPWELL_ERROR_ARGUMENT && !none);
  assert(first_pool_create(1025, &none) == STEPWELL_ERROR_ARGUMENT);
  first_pool_destroy(NULL);
  indices[0] = 5;
  const int fault = run(&alone, NULL);
  assert(fault > 0 && strstr(first_status_text(fault), "'pick'"));
  assert(strstr(first_status_text(fault + 1), "unknown"));
  assert(first_check_weights(weights, sizeof weights - 8) == STEPWELL_ERROR_WEIGHTS);
  weights[7] ^= (char)0x80, weights[15] ^= (char)0x80;
  assert(first_check_weights(weights, sizeof weights) == STEPWELL_ERROR_WEIGHTS);
}

int main(void) {
  pthread_t callers[CALLERS];
  read_file("first/first.weights", weights, sizeof weights);
  read_file("second/second.weights", others, sizeof others);
  for (size_t n = 0; n < sizeof x / sizeof *x; n++) x[n] = (float)(n % 7) - 3;
  try_the_table();
  assert(first_check_cpu() == STEPWELL_OK && !first_check_weights(weights, sizeof weights));
  assert(first_pool_create(THREADS, &pool) == STEPWELL_OK && allocations == 1);

  assert(run(&alone, NULL) == STEPWELL_OK);
  for (int n = 0; n < CALLERS; n++) assert(!pthread_create(&callers[n], NULL, keep_running, &shared[n]));
  for (int n = 0; n < CALLERS; n++) assert(!pthread_join(callers[n], NULL));
  void *outputs[] = {shared[0].y, shared[0].z};
  assert(second_run(others, inputs, outputs, shared[0].scratch, NULL) == STEPWELL_OK);
  assert(memcmp(shared[0].y, alone.y, sizeof alone.y) && allocations == 1);

  first_pool_destroy(pool);
  try_bad_calls();
  puts("all held");
  return 0;
}
