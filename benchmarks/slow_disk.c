/* Preloaded, this makes every sync of the process take SYNC_DELAY_MS longer, and counts them. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

_Atomic long delayed_syncs;

static int sync_slowly(long call, int descriptor) {
    delayed_syncs++;
    usleep(1000 * atoi(getenv("SYNC_DELAY_MS")));
    return syscall(call, descriptor);
}

int fsync(int descriptor) { return sync_slowly(SYS_fsync, descriptor); }
int fdatasync(int descriptor) { return sync_slowly(SYS_fdatasync, descriptor); }
