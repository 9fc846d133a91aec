/* Preloaded into Redis, which takes TIME and key expiry from gettimeofday. See wall_clock.py. */

#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static const volatile int64_t *offset;

__attribute__((constructor)) static void map_offset(void) {
    int file = open(getenv("SOAK_CLOCK_OFFSET"), O_RDONLY);
    void *mapped = mmap(NULL, sizeof *offset, PROT_READ, MAP_SHARED, file, 0);
    if (mapped == MAP_FAILED) abort();
    offset = mapped;
    close(file);
}

int gettimeofday(struct timeval *restrict result, void *restrict zone) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    /* Another library's constructor may ask before ours has run. */
    result->tv_sec = now.tv_sec + (offset ? *offset : 0);
    result->tv_usec = now.tv_nsec / 1000;
    return 0;
}
