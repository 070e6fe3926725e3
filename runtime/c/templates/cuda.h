/* These need a current context, the same for all. A stream is a CUstream or a cudaStream_t. */
struct CUstream_st;

/* Hands the library's PTX to the driver. Unload only when no run is under way; null is ignored. */
typedef struct ${name}_kernels ${name}_kernels;
int ${name}_load(${name}_kernels **kernels);
void ${name}_unload(${name}_kernels *kernels);

/* Turns `file`, which holds $name.weights on the host, into the `weights` of a run on the device.
   It waits for the stream, so `file` and `scratch` may be freed when it returns. */
#define ${NAME}_PREPARED_SIZE ${prepared_size}u
#define ${NAME}_PREPARE_SCRATCH_SIZE ${prepare_scratch_size}u
int ${name}_prepare(const void *file, void *weights, void *scratch,
    const ${name}_kernels *kernels, struct CUstream_st *stream);

/* Puts a run on the stream, and allocates nothing. The two lists are on the host, and all other
   memory is on the device. Only outputs and scratch are written, and they must overlap nothing
   else. Runs at the same time need their own outputs and scratch. It waits for the stream only if
   the model has an index or an integer division to check. */
#define ${NAME}_SCRATCH_SIZE ${scratch_size}u
int ${name}_run(const void *weights, const void *const inputs[], void *const outputs[],
    void *scratch, const ${name}_kernels *kernels, struct CUstream_st *stream);

/* Random operators draw new numbers in each ${name}_run. Here they draw those of call number
   `call`, from 0, of a model with that seed. */
int ${name}_run_seeded(const void *weights, const void *const inputs[], void *const outputs[],
    void *scratch, const ${name}_kernels *kernels, struct CUstream_st *stream,
    uint64_t seed, uint64_t call);
