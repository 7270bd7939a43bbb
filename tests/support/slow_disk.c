/* Preloaded into a server, this delays each sync, and can make it fail.
 *
 * DISK_CONTROL names a file with two numbers: the delay in microseconds, and an errno or 0. The
 * file is read again for every sync, so a test can change the disk under a running server.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static int sync_as_told(const char *name, int descriptor) {
    char text[64] = {0}, *rest;
    int control = open(getenv("DISK_CONTROL"), O_RDONLY | O_CLOEXEC);
    if (control < 0 || read(control, text, sizeof text - 1) < 0) abort();
    close(control);

    long micros = strtol(text, &rest, 10), failure = strtol(rest, NULL, 10);
    struct timespec pause = {micros / 1000000, micros % 1000000 * 1000};
    while (micros && nanosleep(&pause, &pause)) {}
    if (failure) {
        errno = failure;
        return -1;
    }
    int (*real)(int) = dlsym(RTLD_NEXT, name);
    return real(descriptor);
}

int fsync(int descriptor) { return sync_as_told("fsync", descriptor); }
int fdatasync(int descriptor) { return sync_as_told("fdatasync", descriptor); }
