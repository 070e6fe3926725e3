/* All that is particular to a CPU. One session could serve any sizes, with a plan for each. */

struct session {
  void *weights, **inputs, **outputs, *scratch;
  size_t scratch_size;
  ${name}_pool *pool;
  ${name}_plan plan;
};

/* The scratch grows until it suffices, which a model may learn only from its data. */
static void run(struct session *s) {
  const void *const *inputs = (const void *const *)s->inputs;
  int status;
  while ((status = ${name}_run(s->weights, inputs, s->outputs, s->scratch, s->scratch_size,
                               s->pool, &s->plan)) == STEPWELL_NEEDS_SCRATCH) {
    free(s->scratch);
    s->scratch = allocate(s->scratch_size = s->plan.scratch_size);
  }
  check(status, "running");
}
