/* Embeds sentences of any length with one bundle of a BERT-like model, such as all-MiniLM-L6-v2.
 *
 *   stepwell compile minilm.onnx -o minilm --name minilm
 *   cc -O2 -I minilm examples/embed_sentences.c minilm/libminilm.a -lm -pthread -o embed
 *   ./embed minilm/minilm.weights "101 7592 102" "101 7592 2088 999 102"
 *
 * A sentence is its tokens' numbers. Each gives a line: the mean of its tokens' vectors.
 */

#include <stdio.h>
#include <stdlib.h>

#include "minilm.h"

enum { MOST_TOKENS = 512 };

static void require(int holds, const char *problem) {
  if (holds) return;
  fprintf(stderr, "%s\n", problem);
  exit(2);
}

static void check(int status) { require(status == STEPWELL_OK, minilm_status_text(status)); }

static void *read_weights(const char *path) {
  void *weights = aligned_alloc(MINILM_ALIGNMENT, MINILM_WEIGHTS_SIZE);
  FILE *file = fopen(path, "rb");
  require(weights && file, "cannot read the weights");
  check(minilm_check_weights(weights, fread(weights, 1, MINILM_WEIGHTS_SIZE, file)));
  fclose(file);
  return weights;
}

static void embed(const void *weights, minilm_pool *pool, const char *sentence) {
  int64_t tokens[MOST_TOKENS], mask[MOST_TOKENS], types[MOST_TOKENS] = {0}, length = 0;
  for (char *end; *sentence; sentence = end) {
    require(length < MOST_TOKENS, "a sentence is too long");
    tokens[length] = strtoll(sentence, &end, 10), mask[length++] = 1;
    require(end != sentence, "a sentence must be numbers, with spaces between them");
  }
  require(length > 0, "a sentence is empty");

  const minilm_sizes sizes = {.batch_size = 1, .sequence_length = length};
  minilm_plan plan;
  check(minilm_plan_init(&plan, &sizes, MINILM_THREADS));
  float *vectors = malloc(plan.outputs[0].size);
  void *scratch = aligned_alloc(MINILM_ALIGNMENT, plan.scratch_size);
  require(vectors && scratch, "there is not enough memory");

  const void *inputs[MINILM_INPUT_COUNT];
  inputs[MINILM_INDEX_OF_INPUT_input_ids] = tokens;
  inputs[MINILM_INDEX_OF_INPUT_attention_mask] = mask;
  inputs[MINILM_INDEX_OF_INPUT_token_type_ids] = types;
  void *outputs[MINILM_OUTPUT_COUNT] = {vectors};
  check(minilm_run(weights, inputs, outputs, scratch, plan.scratch_size, pool, &plan));

  const int64_t width = plan.outputs[0].shape[2];
  for (int64_t feature = 0; feature < width; feature++) {
    double sum = 0;
    for (int64_t token = 0; token < length; token++) sum += vectors[token * width + feature];
    printf("%.7g%c", sum / (double)length, feature + 1 < width ? ' ' : '\n');
  }
  free(scratch);
  free(vectors);
}

int main(int argc, char **argv) {
  require(argc > 2, "usage: embed WEIGHTS SENTENCE...");
  void *weights = read_weights(argv[1]);
  minilm_pool *pool;
  check(minilm_pool_create(MINILM_THREADS, &pool));
  for (int n = 2; n < argc; n++) embed(weights, pool, argv[n]);
  minilm_pool_destroy(pool);
  free(weights);
  return 0;
}
