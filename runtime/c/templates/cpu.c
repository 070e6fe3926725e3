/* All that is particular to a CPU. */

struct session {
  void *weights, **inputs, **outputs, *scratch;
  ${name}_pool *pool;
};

static void open_session(struct session *s, void *weights, void **inputs, void **outputs,
                         int threads) {
  s->weights = weights, s->inputs = inputs, s->outputs = outputs, s->pool = NULL;
  if (threads != 1) check(${name}_pool_create(threads, &s->pool), "starting threads");
  s->scratch = allocate(${NAME}_SCRATCH_SIZE(threads));
}

static void run(struct session *s) {
  const void *const *inputs = (const void *const *)s->inputs;
  check(${name}_run(s->weights, inputs, s->outputs, s->scratch, s->pool), "running");
}

static void close_session(struct session *s) {
  ${name}_pool_destroy(s->pool);
  free(s->scratch);
}
