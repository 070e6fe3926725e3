/* All that is particular to a GPU. These declarations stand in for cuda.h, so that the example
   needs the driver and no toolkit. */

#ifdef __cplusplus
extern "C" {
#endif
int cuInit(unsigned flags);
int cuDeviceGet(int *device, int ordinal);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxPushCurrent_v2(void *context);
int cuStreamCreate(struct CUstream_st **stream, unsigned flags);
int cuStreamSynchronize(struct CUstream_st *stream);
int cuStreamDestroy_v2(struct CUstream_st *stream);
int cuMemAlloc_v2(void **address, size_t size);
int cuMemFree_v2(void *address);
int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t size, struct CUstream_st *stream);
int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t size, struct CUstream_st *stream);
#ifdef __cplusplus
}
#endif

#define DRIVER(call) check_driver(call, #call)

static void check_driver(int result, const char *call) {
  check(result ? STEPWELL_ERROR_DRIVER - result : STEPWELL_OK, call);
}

static void *on_device(size_t size) {
  void *address = NULL;
  DRIVER(cuMemAlloc_v2(&address, size + !size));
  return address;
}

struct session {
  void *weights, *inputs[INPUT_SLOTS], *outputs[OUTPUT_SLOTS], *scratch, **host_outputs;
  ${name}_kernels *kernels;
  struct CUstream_st *stream;
};

static void open_session(struct session *s, void *file, void **inputs, void **outputs,
                         int threads) {
  int device = 0;
  void *context = NULL;
  (void)threads;
  DRIVER(cuInit(0));
  DRIVER(cuDeviceGet(&device, 0));
  DRIVER(cuDevicePrimaryCtxRetain(&context, device));
  DRIVER(cuCtxPushCurrent_v2(context));
  DRIVER(cuStreamCreate(&s->stream, 0));
  check(${name}_load(&s->kernels), "loading the kernels");

  void *staging = on_device(${NAME}_PREPARE_SCRATCH_SIZE);
  s->weights = on_device(${NAME}_PREPARED_SIZE);
  check(${name}_prepare(file, s->weights, staging, s->kernels, s->stream), "preparing weights");
  DRIVER(cuMemFree_v2(staging));

  s->scratch = on_device(${NAME}_SCRATCH_SIZE);
  s->host_outputs = outputs;
  for (size_t n = 0; n < model->output_count; n++) s->outputs[n] = on_device(model->outputs[n].size);
  for (size_t n = 0; n < model->input_count; n++) {
    s->inputs[n] = on_device(model->inputs[n].size);
    DRIVER(cuMemcpyHtoDAsync_v2(s->inputs[n], inputs[n], model->inputs[n].size, s->stream));
  }
}

static void run(struct session *s) {
  const void *const *inputs = (const void *const *)s->inputs;
  check(${name}_run(s->weights, inputs, s->outputs, s->scratch, s->kernels, s->stream), "running");
  DRIVER(cuStreamSynchronize(s->stream));
}

static void close_session(struct session *s) {
  for (size_t n = 0; n < model->output_count; n++)
    DRIVER(cuMemcpyDtoHAsync_v2(s->host_outputs[n], s->outputs[n], model->outputs[n].size, s->stream));
  DRIVER(cuStreamSynchronize(s->stream));
  for (size_t n = 0; n < model->output_count; n++) DRIVER(cuMemFree_v2(s->outputs[n]));
  for (size_t n = 0; n < model->input_count; n++) DRIVER(cuMemFree_v2(s->inputs[n]));
  DRIVER(cuMemFree_v2(s->scratch));
  DRIVER(cuMemFree_v2(s->weights));
  DRIVER(cuStreamDestroy_v2(s->stream));
  ${name}_unload(s->kernels);
}
