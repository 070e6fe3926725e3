$cpu_common
#ifndef STEPWELL_FORMAT_2 /* what all bundles with open shapes share */
#define STEPWELL_FORMAT_2
enum { STEPWELL_NEEDS_SCRATCH = $NEEDS_SCRATCH }; /* see ${name}_run */
#endif

/* The open dimensions of the inputs, each from 0 up. The code is fastest at the typical ones. */
typedef struct {
  $members
} ${name}_sizes;
#define ${NAME}_TYPICAL_SIZES {$typical}

/* An input or output of one run. Where its shape depends on the data, only a run that succeeds
   gives that: until then such a dimension is -1, and `size` is 0. */
typedef struct {
  int64_t shape[$most_rank]; /* of which the first RANK count */
  size_t size;
  const void *data; /* an output's elements, after a run that succeeded; otherwise null */
} ${name}_tensor;

/* What a run at some sizes needs and gives. It owns no memory, and serves any number of runs. */
typedef struct {
  size_t scratch_size; /* a multiple of ${NAME}_ALIGNMENT, and never 0 */
  ${name}_tensor inputs[$input_slots], outputs[$output_slots];
  struct {
    ${name}_sizes sizes;
    uint64_t key[2], keeps_key;
  } internal;
} ${name}_plan;

/* Checks the sizes and fills in the plan, for a pool of that many threads. No pool counts as 1.
   Sizes that the model cannot take give a status above 0. It is quick enough for every run. */
int ${name}_plan_init(${name}_plan *plan, const ${name}_sizes *sizes, int threads);

/* Computes the outputs, and allocates nothing. `weights` holds $name.weights, each input and
   output has the `size` in the plan, and `pool` may be null. Only the plan, outputs and scratch
   are written, and they must overlap nothing else. Runs at the same time need their own plan,
   outputs and scratch; they may share the rest.

   An output whose shape depends on the data is left in the scratch, at its `data`, and its place
   in `outputs` is ignored. Such a model may also find midway that it needs more scratch. Like any
   run with too little, it then raises plan->scratch_size and asks to be called again:

     while ((status = ${name}_run(weights, inputs, outputs, scratch, size, pool, &plan))
            == STEPWELL_NEEDS_SCRATCH) {
       free(scratch);
       scratch = aligned_alloc(${NAME}_ALIGNMENT, size = 2 * plan.scratch_size);
     }

   The scratch may be null if its size is 0. Keep it for later runs, which then seldom repeat. */
int ${name}_run(const void *weights, const void *const inputs[], void *const outputs[],
    void *scratch, size_t scratch_size, ${name}_pool *pool, ${name}_plan *plan);

/* Random operators draw new numbers in each ${name}_run, but for one that is repeated with more
   scratch. Here they draw those of call number `call`, from 0, of a model with that seed. */
int ${name}_run_seeded(const void *weights, const void *const inputs[], void *const outputs[],
    void *scratch, size_t scratch_size, ${name}_pool *pool, ${name}_plan *plan,
    uint64_t seed, uint64_t call);
