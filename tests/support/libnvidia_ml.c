/* Stands in for libnvidia-ml.so.1, with three GPUs:
 *   0 answers everything, is power-capped, and runs the processes that FAKE_NVML_PID names;
 *   1 is idle, and refuses utilisation (as under MIG) and the energy counter (as before Volta);
 *   2 may not be opened, as in a container that was not given it.
 * Only GPU 0 has performance counters. They replay the file that FAKE_NVML_COUNTERS names.
 * With -DOLD_DRIVER, only the deprecated temperature and throttle calls exist. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7 };
typedef unsigned long long u64;
typedef long Gpu; /* A handle: the index plus one. */

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Gpu *gpu) {
  *gpu = index + 1;
  return index == 2 ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetUUID(Gpu gpu, char *text, unsigned size) {
  snprintf(text, size, "GPU-%s", gpu == 1 ? "aaaa-1111" : "bbbb-2222");
  return SUCCESS;
}

int nvmlDeviceGetName(Gpu gpu, char *text, unsigned size) {
  snprintf(text, size, "Stand-in %ld", gpu - 1);
  return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Gpu gpu, unsigned *rates) {
  rates[0] = 87, rates[1] = 40;
  return gpu == 1 ? SUCCESS : NO_PERMISSION;
}

int nvmlDeviceGetMemoryInfo(Gpu gpu, u64 *total_free_used) {
  total_free_used[0] = 80ULL << 30, total_free_used[1] = 20ULL << 30, total_free_used[2] = 60ULL << 30;
  return SUCCESS;
}

int nvmlDeviceGetPowerUsage(Gpu gpu, unsigned *mw) { *mw = gpu == 1 ? 250000 : 60000; return SUCCESS; }
int nvmlDeviceGetClockInfo(Gpu gpu, int clock, unsigned *mhz) { *mhz = clock == 1 ? 1200 : 2600; return SUCCESS; }

/* Counts 300 W, so that a test can tell it from the power reading. */
int nvmlDeviceGetTotalEnergyConsumption(Gpu gpu, u64 *mj) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  *mj = 300 * (now.tv_sec * 1000000ULL + now.tv_nsec / 1000) / 1000;
  return gpu == 1 ? SUCCESS : NOT_SUPPORTED;
}

typedef struct { unsigned pid; u64 bytes; unsigned instances[2]; } Process;

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned *count, Process *found) {
  const char *named = getenv("FAKE_NVML_PID");
  unsigned pids[2], room = *count;
  *count = gpu == 1 && named ? sscanf(named, "%u,%u", pids, pids + 1) : 0;
  if (*count > room) return INSUFFICIENT_SIZE;
  for (unsigned at = 0; at < *count; at++) found[at] = (Process){pids[at], 5ULL << 30};
  return SUCCESS;
}

typedef struct { unsigned id, status; double value; char *names[3]; } Metric;
typedef struct { unsigned version, count; int *older, *newer; Metric metrics[]; } Request;

int nvmlGpmQueryDeviceSupport(Gpu gpu, unsigned *version_support) {
  version_support[1] = gpu == 1 && getenv("FAKE_NVML_COUNTERS");
  return SUCCESS;
}

int nvmlGpmSampleAlloc(int **sample) { *sample = calloc(1, sizeof(int)); return SUCCESS; }
int nvmlGpmSampleFree(int *sample) { free(sample); return SUCCESS; }
int nvmlGpmSampleGet(Gpu gpu, int *sample) { static int taken; *sample = ++taken; return SUCCESS; }

/* Each reading is the next of the ten rows that come last before the recording's first profile. */
int nvmlGpmMetricsGet(Request *request) {
  static const int column_of_metric[] = {[1] = 1, [2] = 2, [3] = 3, [5] = 4, [10] = 5, [12] = 7};
  static double rows[4096][8];
  char path[4096], line[256];
  double until_s;
  int count = 0;
  if (!*request->older || *request->newer != *request->older + 1) return INVALID_ARGUMENT;
  sscanf(getenv("FAKE_NVML_COUNTERS"), "%lf:%4095[^\n]", &until_s, path);
  FILE *file = fopen(path, "r");
  while (fgets(line, sizeof line, file) && atof(line) < until_s) {
    char *rest = line;
    for (int column = 0; column < 8; column++) rows[count][column] = atof(strsep(&rest, ","));
    count++;
  }
  fclose(file);
  for (Metric *metric = request->metrics; metric < request->metrics + request->count; metric++)
    metric->value = rows[count - 1 - *request->newer % 10][column_of_metric[metric->id]];
  return SUCCESS;
}

#ifdef OLD_DRIVER
int nvmlDeviceGetTemperature(Gpu gpu, int sensor, unsigned *celsius) { *celsius = 71; return SUCCESS; }
#define CLOCK_EVENTS nvmlDeviceGetCurrentClocksThrottleReasons
#else
int nvmlDeviceGetTemperatureV(Gpu gpu, int *version_sensor_celsius) { version_sensor_celsius[2] = 71; return SUCCESS; }
#define CLOCK_EVENTS nvmlDeviceGetCurrentClocksEventReasons
#endif
int CLOCK_EVENTS(Gpu gpu, u64 *bits) { *bits = gpu == 1 ? 0x4 : 0x1; return SUCCESS; }

/* Once FAKE_NVML_FAULT is set, GPU 0 has new errors beside its old ones, and falls off the bus. */
static int is_faulty(Gpu gpu) { return gpu == 1 && getenv("FAKE_NVML_FAULT"); }

int nvmlDeviceGetIndex(Gpu gpu, unsigned *index) { *index = gpu - 1; return SUCCESS; }

int nvmlDeviceGetTotalEccErrors(Gpu gpu, int kind, int counter, u64 *count) {
  *count = 5 + 2 * is_faulty(gpu);
  return gpu == 1 ? SUCCESS : NOT_SUPPORTED;
}

typedef struct { unsigned id, scope; long long times[2]; unsigned type, status; u64 value; } Field;

int nvmlDeviceGetFieldValues(Gpu gpu, int count, Field *fields) {
  enum { RECOVERIES = 59 };
  for (Field *field = fields; field < fields + count; field++)
    field->status = SUCCESS, field->value = 9 + (field->id == RECOVERIES && is_faulty(gpu));
  return SUCCESS;
}

int nvmlEventSetCreate(long *set) { *set = 1; return SUCCESS; }
int nvmlEventSetFree(long set) { return SUCCESS; }
int nvmlDeviceRegisterEvents(Gpu gpu, u64 kinds, long set) { return SUCCESS; }

int nvmlEventSetWait_v2(long set, u64 *gpu_kind_xid, unsigned timeout_ms) {
  enum { TIMEOUT = 10 };
  static int was_told;
  gpu_kind_xid[0] = 1, gpu_kind_xid[1] = 8, gpu_kind_xid[2] = 79;
  return is_faulty(1) && !was_told++ ? SUCCESS : TIMEOUT;
}
