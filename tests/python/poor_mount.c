/* Preloaded by test_mounts.py. Under a folder named "mount", locks fail with LOCK_ERROR and syncing
   a folder fails with SYNC_ERROR, unless that is 0. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>

extern long readlink(const char *, char *, size_t);

static int fails(int descriptor, int error) {
    char link[64], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    readlink(link, path, sizeof path - 2);
    return error && strstr(strcat(path, "/"), "/mount/") && (errno = error);
}

long syscall(long number, long a, long b, long c, long d, long e, long f) {
    static long (*real)(long, ...);
    if (!real) real = dlsym(RTLD_NEXT, "syscall");
    int is_lock = number == SYS_fcntl && b >= F_OFD_GETLK && b <= F_OFD_SETLKW;
    return is_lock && fails(a, LOCK_ERROR) ? -1 : real(number, a, b, c, d, e, f);
}

int flock(int descriptor, int operation) {
    if (fails(descriptor, LOCK_ERROR)) return -1;
    return syscall(SYS_flock, descriptor, operation, 0, 0, 0, 0);
}

int fsync(int descriptor) {
    struct stat status;
    if (!fstat(descriptor, &status) && S_ISDIR(status.st_mode) && fails(descriptor, SYNC_ERROR))
        return -1;
    return syscall(SYS_fsync, descriptor, 0, 0, 0, 0, 0);
}
