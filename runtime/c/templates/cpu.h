/* Whether this CPU can run the model. ${name}_run and ${name}_pool_create ask that too. */
int ${name}_check_cpu(void);

/* A pool of 1 to 1024 threads, of which the caller of ${name}_run is one. Results do not depend
   on their number. Destroy a pool only when no run is using it; null is ignored. */
#define ${NAME}_THREADS $threads /* how many the kernels were cut up for */
typedef struct ${name}_pool ${name}_pool;
int ${name}_pool_create(int threads, ${name}_pool **pool);
void ${name}_pool_destroy(${name}_pool *pool);

/* The scratch of one run with a pool of that many threads. No pool counts as 1. */
#define ${NAME}_SCRATCH_SIZE(threads) \
  (${arena}u + ${thread_workspace}u * (size_t)(threads) > ${scratch_size}u \
       ? ${arena}u + ${thread_workspace}u * (size_t)(threads) : ${scratch_size}u)
size_t ${name}_scratch_size(int threads);

/* Computes the outputs, and allocates nothing. `weights` holds $name.weights, and `pool` may be
   null. Only outputs and scratch are written, and they must overlap nothing else. Runs at the
   same time need their own outputs and scratch; they may share the rest. */
int ${name}_run(const void *weights, const void *const inputs[], void *const outputs[],
    void *scratch, ${name}_pool *pool);

/* Random operators draw new numbers in each ${name}_run. Here they draw those of call number
   `call`, from 0, of a model with that seed. */
int ${name}_run_seeded(const void *weights, const void *const inputs[], void *const outputs[],
    void *scratch, ${name}_pool *pool, uint64_t seed, uint64_t call);
