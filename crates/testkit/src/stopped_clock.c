/* Preloaded into a server, this makes its wall clock read the microseconds in the file $STOPPED_CLOCK. */
#include <fcntl.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/time.h>
#include <unistd.h>

int gettimeofday(struct timeval *time, void *zone) {
    static int file = -1;
    int64_t micros;
    if (file < 0) file = open(getenv("STOPPED_CLOCK"), O_RDONLY);
    if (pread(file, &micros, sizeof micros, 0) != sizeof micros) abort();
    time->tv_sec = micros / 1000000;
    time->tv_usec = micros % 1000000;
    return 0;
}
