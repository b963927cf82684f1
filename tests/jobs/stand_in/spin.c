/* Keeps a core busy for some nanoseconds, as CUDA does while it waits. */
#include <sched.h>
#include <time.h>

static long long now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000LL + now.tv_nsec;
}

void spin(long long ns) {
  /* It yields in a long wait, so that a few ranks fit on a few cores. */
  for (long long end = now_ns() + ns; now_ns() < end;)
    if (ns > 100000) sched_yield();
}
