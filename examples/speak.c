/* Speaks sentences with one bundle of a piper voice. Only a run finds how long each one lasts.
 *
 *   stepwell compile voice.onnx -o piper --name piper
 *   cc -O2 -I piper examples/speak.c piper/libpiper.a -lm -pthread -o speak
 *   ./speak piper/piper.weights "0.667 1 0.8" "1 0 20 0 59 0 2" "1 0 35 0 62 0 24 0 2" > speech.raw
 *
 * The first list is the voice's noise, slowness and noise in durations. A sentence is its phonemes'
 * numbers. The sound is float32 samples of one channel, at the voice's rate.
 */

#include <stdio.h>
#include <stdlib.h>

#include "piper.h"

enum { MOST_PHONEMES = 2048 };

struct voice {
  void *weights, *scratch;
  size_t scratch_size;
  piper_pool *pool;
  float scales[3];
};

static void require(int holds, const char *problem) {
  if (holds) return;
  fprintf(stderr, "%s\n", problem);
  exit(2);
}

static void check(int status) { require(status == STEPWELL_OK, piper_status_text(status)); }

static void *read_weights(const char *path) {
  void *weights = aligned_alloc(PIPER_ALIGNMENT, PIPER_WEIGHTS_SIZE);
  FILE *file = fopen(path, "rb");
  require(weights && file, "cannot read the weights");
  check(piper_check_weights(weights, fread(weights, 1, PIPER_WEIGHTS_SIZE, file)));
  fclose(file);
  return weights;
}

static void speak(struct voice *v, const char *sentence) {
  int64_t phonemes[MOST_PHONEMES], length = 0;
  for (char *end; *sentence; sentence = end) {
    require(length < MOST_PHONEMES, "a sentence is too long");
    phonemes[length++] = strtoll(sentence, &end, 10);
    require(end != sentence, "a sentence must be numbers, with spaces between them");
  }

  const piper_sizes sizes = {.batch_size = 1, .phonemes = length};
  piper_plan plan;
  check(piper_plan_init(&plan, &sizes, PIPER_THREADS));

  const void *inputs[PIPER_INPUT_COUNT];
  inputs[PIPER_INDEX_OF_INPUT_input] = phonemes;
  inputs[PIPER_INDEX_OF_INPUT_input_lengths] = &length;
  inputs[PIPER_INDEX_OF_INPUT_scales] = v->scales;
  void *outputs[PIPER_OUTPUT_COUNT] = {NULL}; /* the sound is left in the scratch */
  int status;
  while ((status = piper_run(v->weights, inputs, outputs, v->scratch, v->scratch_size, v->pool,
                             &plan)) == STEPWELL_NEEDS_SCRATCH) {
    free(v->scratch);
    v->scratch = aligned_alloc(PIPER_ALIGNMENT, v->scratch_size = 2 * plan.scratch_size);
    require(v->scratch != NULL, "there is not enough memory");
  }
  check(status);

  const piper_tensor *sound = &plan.outputs[0];
  require(fwrite(sound->data, 1, sound->size, stdout) == sound->size, "cannot write the sound");
  fprintf(stderr, "%lld phonemes, %zu samples\n", (long long)length, sound->size / sizeof(float));
}

int main(int argc, char **argv) {
  struct voice v = {0};
  require(argc > 3 && sscanf(argv[2], "%f %f %f", v.scales, v.scales + 1, v.scales + 2) == 3,
          "usage: speak WEIGHTS SCALES SENTENCE...");
  v.weights = read_weights(argv[1]);
  check(piper_pool_create(PIPER_THREADS, &v.pool));
  for (int n = 3; n < argc; n++) speak(&v, argv[n]);
  require(fflush(stdout) == 0, "cannot write the sound");
  piper_pool_destroy(v.pool);
  free(v.scratch);
  free(v.weights);
  return 0;
}
