/* Whether this CPU can run the model. ${name}_run and ${name}_pool_create ask that too. */
int ${name}_check_cpu(void);

/* A pool of 1 to 1024 threads, of which the caller of ${name}_run is one. Results do not depend
   on their number. Destroy a pool only when no run is using it; null is ignored. */
#define ${NAME}_THREADS $threads /* how many the kernels were cut up for */
typedef struct ${name}_pool ${name}_pool;
int ${name}_pool_create(int threads, ${name}_pool **pool);
void ${name}_pool_destroy(${name}_pool *pool);
