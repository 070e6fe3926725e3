/* Runs $name. Start your own program from a copy: the bundle checks that this file is unchanged.
 *
 *   cc -O2 main.c lib$name.a $libraries -o ../run_$name
 *   ../run_$name [-w WEIGHTS] [-t THREADS] [-r RUNS]$size_flag [-i FILE]... [-o FILE]...
 *
 * Each -i names the raw bytes of the next input, and each -o a file for those of the next output.
 * Inputs that are not given are zeros, or ones if they are integers. -r times further runs.$size_help
 */

#define _GNU_SOURCE 1
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "$name.h"

/* One more than needed, since C has no empty arrays. */
enum { INPUT_SLOTS = ${NAME}_INPUT_COUNT + 1, OUTPUT_SLOTS = ${NAME}_OUTPUT_COUNT + 1 };

static const stepwell_model_t *const model = &${name}_info;

static void fail(const char *what, const char *why) {
  fprintf(stderr, "%s: %s\n", what, why);
  exit(2);
}

static void check(int status, const char *what) {
  if (status == STEPWELL_OK) return;
  fprintf(stderr, "%s: %s (status %d)\n", what, ${name}_status_text(status), status);
  exit(2);
}

/* Large blocks get huge pages, on which kernels are a few percent faster. */
static void *allocate(size_t size) {
  const size_t huge_page = 2 << 20, alignment = size < huge_page / 2 ? model->alignment : huge_page;
  const size_t rounded = (size / alignment + 1) * alignment;
  void *block = NULL;
  if (posix_memalign(&block, alignment, alignment == huge_page ? rounded : size + !size))
    fail("allocating", "there is not enough memory");
  if (alignment == huge_page) madvise(block, rounded, MADV_HUGEPAGE);
  return block;
}

static void *read_file(const char *path, size_t size) {
  void *content = allocate(size);
  FILE *file = fopen(path, "rb");
  if (!file) fail(path, "cannot be read");
  if (fread(content, 1, size, file) != size || fgetc(file) != EOF) fail(path, "has the wrong size$size_hint");
  fclose(file);
  return content;
}

static void write_file(const char *path, const void *content, size_t size) {
  FILE *file = fopen(path, "wb");
  if (!file || fwrite(content, 1, size, file) != size || fclose(file))
    fail(path, "cannot be written");
}

static void *default_input(const stepwell_tensor_t *tensor) {
  char *content = (char *)memset(allocate(tensor->size), 0, tensor->size);
  if (strstr(tensor->dtype, "int"))
    for (size_t at = 0; at < tensor->size; at += tensor->element_size) content[at] = 1;
  return content;
}

static void print_output(size_t number, const stepwell_tensor_t *tensor, const void *content) {
  printf("output %zu: %s[", number, tensor->dtype);
  for (size_t axis = 0; axis < tensor->rank; axis++)
    printf("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
  printf("]");
  for (size_t n = 0; n < 4 && n < tensor->size / tensor->element_size; n++) {
    if (!strcmp(tensor->dtype, "float32")) printf(" %g", ((const float *)content)[n]);
    if (!strcmp(tensor->dtype, "int64")) printf(" %lld", (long long)((const int64_t *)content)[n]);
  }
  printf("\n");
}

$session
static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int by_value(const void *left, const void *right) {
  const double a = *(const double *)left, b = *(const double *)right;
  return (a > b) - (a < b);
}

static void time_runs(struct session *session, size_t runs) {
  double *times = (double *)allocate(runs * sizeof(double));
  for (size_t n = 0; n < runs; n++) {
    const double started = now();
    run(session);
    times[n] = now() - started;
  }
  qsort(times, runs, sizeof(double), by_value);
  printf("median %.4f ms, fastest %.4f ms\n", times[runs / 2] * 1e3, times[0] * 1e3);
  free(times);
}

/* The number after `skipped` others in a file, or `otherwise`. */
static long number_in(const char *path, int skipped, long otherwise) {
  long number = otherwise;
  FILE *file = fopen(path, "r");
  if (!file) return otherwise;
  while (skipped >= 0 && fscanf(file, "%ld", &number) == 1) skipped--;
  fclose(file);
  return skipped < 0 ? number : otherwise;
}

/* The physical cores that this process may run on. Each is known by the first of its CPUs. */
static long physical_cores(void) {
#ifdef __linux__
  cpu_set_t allowed, cores;
  CPU_ZERO(&cores);
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    for (int cpu = 0; cpu < CPU_SETSIZE; cpu++) {
      char path[80];
      snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu);
      if (CPU_ISSET(cpu, &allowed)) CPU_SET(number_in(path, 0, cpu), &cores);
    }
    return CPU_COUNT(&cores);
  }
#endif
  return sysconf(_SC_NPROCESSORS_ONLN);
}

/* As many as were planned, within the cores and a container's CPU quota (cgroups 2, or else 1). */
static int usual_threads(long threads) {
  const char *both = "/sys/fs/cgroup/cpu.max";
  const long quota = number_in(both, 0, number_in("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", 0, 0));
  const long period = number_in(both, 1, number_in("/sys/fs/cgroup/cpu/cpu.cfs_period_us", 0, 0));
  const long cores = physical_cores();
  if (cores > 0 && cores < threads) threads = cores;
  if (quota > 0 && period > 0 && quota < threads * period) threads = (quota + period - 1) / period;
  return (int)threads;
}

$main