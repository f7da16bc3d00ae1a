/* One bell for the process: a pipe for event loops, a condition variable for blocked threads. */
#include <fcntl.h>
#include <unistd.h>

#include "core.h"

static int ends[2] = {-1, -1};
static atomic_bool pipe_is_full;
static _Atomic uint64_t rings;
static atomic_int dozers;
static pthread_mutex_t lock;
static pthread_cond_t rung;

bool aa_bell_open(void) {
    if (ends[0] >= 0) close(ends[0]), close(ends[1]); /* a forked child must not share its parent's */
    pthread_mutex_init(&lock, NULL);
    aa_init_condition(&rung);
    pipe_is_full = false;
    dozers = 0;
    if (pipe(ends) != 0) return false;
    for (int end = 0; end < 2; end++) {
        fcntl(ends[end], F_SETFL, O_NONBLOCK);
        fcntl(ends[end], F_SETFD, FD_CLOEXEC);
    }
    return true;
}

int aa_bell_descriptor(void) { return ends[0]; }

uint64_t aa_bell_rings(void) { return rings; }

void aa_bell_ring(void) {
    rings++;
    if (!atomic_exchange(&pipe_is_full, true) && write(ends[1], "", 1) != 1) pipe_is_full = false;
    if (dozers) {
        /* Passing through the lock keeps the ring from falling between a dozer's check and its sleep. */
        aa_lock(&lock);
        pthread_mutex_unlock(&lock);
        pthread_cond_broadcast(&rung);
    }
}

/* Reap after clearing: a ring in between leaves no byte behind. */
void aa_bell_clear(void) {
    char bytes[64];
    if (read(ends[0], bytes, sizeof bytes) > 0) pipe_is_full = false;
}

void aa_bell_doze(uint64_t heard, int64_t timeout) {
    int64_t deadline = aa_now() + timeout;
    aa_lock(&lock);
    dozers++;
    while (rings == heard && aa_wait_until(&rung, &lock, deadline)) {}
    dozers--;
    pthread_mutex_unlock(&lock);
}
