/* Links the open bundles `minilm` and `piper`, and tries every promise of their headers.
   It is built with --wrap=malloc, and run under valgrind where there is one. */

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "minilm/minilm.h"
#include "piper/piper.h"

static int allocations;
void *__real_malloc(size_t size);
void *__wrap_malloc(size_t size) { return allocations++, __real_malloc(size); }

static void *read_file(const char *path, size_t size) {
  void *content = aligned_alloc(MINILM_ALIGNMENT, size);
  FILE *file = fopen(path, "rb");
  assert(file && fread(content, 1, size, file) == size && !fclose(file));
  return content;
}

static void try_bad_sizes(const void *weights) {
  const minilm_sizes bad[] = {{-1, 1}, {1, INT64_MIN}, {INT64_MAX, 1}, {1LL << 40, 1LL << 40},
                              {1LL << 32, 1LL << 32}, {0, -1}};
  const void *inputs[] = {weights, weights, weights};
  minilm_plan plan;
  for (size_t n = 0; n < sizeof bad / sizeof *bad; n++) {
    void *outputs[] = {&plan};
    const int status = minilm_plan_init(&plan, &bad[n], 1);
    assert(status > 0 && strstr(minilm_status_text(status), "negative, or"));
    assert(minilm_run(weights, inputs, outputs, NULL, 0, NULL, &plan) == status);
  }
  const minilm_sizes sizes = MINILM_TYPICAL_SIZES;
  assert(sizes.batch_size == 1 && sizes.sequence_length == 20);
  assert(minilm_plan_init(&plan, &sizes, 0) == STEPWELL_ERROR_ARGUMENT);
  assert(minilm_plan_init(&plan, &sizes, 1025) == STEPWELL_ERROR_ARGUMENT);
  assert(minilm_plan_init(&plan, NULL, 1) == STEPWELL_ERROR_ARGUMENT);
  assert(minilm_plan_init(NULL, &sizes, 1) == STEPWELL_ERROR_ARGUMENT);
  assert(minilm_run(weights, inputs, NULL, NULL, 0, NULL, NULL) == STEPWELL_ERROR_ARGUMENT);
}

/* Each block has just the size in the plan, so that valgrind sees a step past it. */
static void try_sizes(const void *weights, minilm_pool *pool, int64_t batch, int64_t length) {
  const minilm_sizes sizes = {.batch_size = batch, .sequence_length = length};
  minilm_plan plan;
  assert(minilm_plan_init(&plan, &sizes, 3) == STEPWELL_OK);
  const minilm_tensor *y = &plan.outputs[0];
  const size_t count = (size_t)(batch * length), size = plan.scratch_size;
  assert(plan.inputs[2].shape[1] == length && plan.inputs[2].size == 8 * count);
  assert(y->shape[0] == batch && y->shape[2] == 96 && y->size == 384 * count && !y->data);

  int64_t *tokens = count ? calloc(count, 8) : NULL;
  const void *inputs[] = {tokens, tokens, tokens};
  void *outputs[] = {count ? malloc(y->size) : NULL}, *nowhere[] = {NULL};
  char *scratch = aligned_alloc(MINILM_ALIGNMENT, size);
  const int before = allocations;
#define RUN(outputs, scratch, size) minilm_run(weights, inputs, outputs, scratch, size, pool, &plan)
  assert(RUN(outputs, scratch, size - 1) == STEPWELL_NEEDS_SCRATCH && plan.scratch_size == size);
  assert(RUN(outputs, NULL, size) == STEPWELL_ERROR_ARGUMENT);
  assert(RUN(outputs, scratch + 8, size) == STEPWELL_ERROR_ARGUMENT);
  assert(RUN(nowhere, scratch, size) == (count ? STEPWELL_ERROR_ARGUMENT : STEPWELL_OK));
  assert(RUN(outputs, scratch, size) == STEPWELL_OK && y->data == outputs[0]);
  if (count) {
    tokens[count - 1] = 50;
    assert(strstr(minilm_status_text(RUN(outputs, scratch, size)), "'pick'") && !y->data);
  }
  assert(allocations == before);
  free(tokens), free(outputs[0]), free(scratch);
}

/* The bundle has the seed 7. However often a call is repeated, it is one call. */
static void try_computed_sizes(const void *weights, uint64_t call) {
  const int64_t phonemes[] = {300, 4000}, length = 2;
  const float scales[] = {1000, 0, 0};
  const void *inputs[] = {phonemes, &length, scales};
  const piper_sizes sizes = {.batch_size = 1, .phonemes = length};
  float durations[2], again[2];
  void *outputs[] = {NULL, durations}, *scratch = NULL;
  piper_plan plan;
  const piper_tensor *sound = &plan.outputs[0];
  assert(piper_plan_init(&plan, &sizes, 1) == STEPWELL_OK);
  assert(sound->shape[0] == -1 && sound->size == 0 && plan.outputs[1].size == sizeof durations);

  size_t size = 0;
  int status, repeats = 0;
  while ((status = piper_run(weights, inputs, outputs, scratch, size, NULL, &plan)) ==
         STEPWELL_NEEDS_SCRATCH) {
    assert(plan.scratch_size > size && !sound->data);
    free(scratch), repeats++;
    scratch = aligned_alloc(PIPER_ALIGNMENT, size = plan.scratch_size);
  }
  assert(status == STEPWELL_OK && repeats == 2 && strstr(piper_status_text(-5), "scratch"));
  assert(sound->shape[0] == (int64_t)(durations[0] + durations[1]));
  assert(sound->size == 4 * (size_t)sound->shape[0] && ((const float *)sound->data)[4096] == 64);

  outputs[1] = again;
  assert(piper_run_seeded(weights, inputs, outputs, scratch, size, NULL, &plan, 7, call) == 0);
  assert(!memcmp(durations, again, sizeof again));
  free(scratch);
}

int main(void) {
  void *table = read_file("minilm/minilm.weights", MINILM_WEIGHTS_SIZE);
  void *voice = read_file("piper/piper.weights", PIPER_WEIGHTS_SIZE);
  const stepwell_tensor_t *y = &minilm_info.outputs[0];
  assert(y->rank == 3 && y->shape[1] == -1 && y->shape[2] == 96 && y->size == 0);
  try_bad_sizes(table);

  minilm_pool *pool;
  assert(minilm_pool_create(3, &pool) == STEPWELL_OK);
  for (int64_t batch = 0; batch < 3; batch++)
    for (int64_t length = 0; length < 200; length = 3 * length + 1)
      try_sizes(table, pool, batch, length);
  minilm_pool_destroy(pool);

  for (uint64_t call = 0; call < 3; call++) try_computed_sizes(voice, call);
  free(table), free(voice);
  puts("all held");
  return 0;
}
