/* Stands in for libnvidia-ml.so.1, with three GPUs:
 *   0 answers everything, is power-capped, and runs the process that FAKE_NVML_PID names;
 *   1 is idle, and refuses utilisation (as under MIG) and the energy counter (as before Volta);
 *   2 may not be opened, as in a container that was not given it.
 * With -DOLD_DRIVER, only the deprecated temperature and throttle calls exist. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, INSUFFICIENT_SIZE = 7 };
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

int nvmlDeviceGetComputeRunningProcesses_v3(Gpu gpu, unsigned *count, unsigned *first_pid) {
  const char *pid = getenv("FAKE_NVML_PID");
  unsigned room = *count;
  *count = gpu == 1 && pid;
  if (*count > room) return INSUFFICIENT_SIZE;
  if (*count) *first_pid = atoi(pid);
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
