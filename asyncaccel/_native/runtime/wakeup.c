/* One wakeup for the process: a pipe for event loops, a condition variable for blocked threads. */
#include <fcntl.h>
#include <unistd.h>

#include "runtime.h"

static int ends[2] = {-1, -1};
static atomic_bool pipe_has_byte;
static _Atomic uint64_t notifications;
static atomic_int sleepers;
static pthread_mutex_t lock;
static pthread_cond_t notified;

bool aa_wakeup_open(void) {
    if (ends[0] >= 0) close(ends[0]), close(ends[1]); /* a forked child must not share its parent's */
    pthread_mutex_init(&lock, NULL);
    aa_init_condition(&notified);
    pipe_has_byte = false;
    sleepers = 0;
    if (pipe(ends) != 0) return false;
    for (int end = 0; end < 2; end++) {
        fcntl(ends[end], F_SETFL, O_NONBLOCK);
        fcntl(ends[end], F_SETFD, FD_CLOEXEC);
    }
    return true;
}

int aa_wakeup_descriptor(void) { return ends[0]; }

uint64_t aa_notifications(void) { return notifications; }

void aa_notify(void) {
    notifications++;
    if (!atomic_exchange(&pipe_has_byte, true) && write(ends[1], "", 1) != 1) pipe_has_byte = false;
    if (sleepers) {
        /* A sleeper holds the lock from its check until it sleeps. A broadcast in between would be lost, so wait that out. */
        aa_lock(&lock);
        pthread_mutex_unlock(&lock);
        pthread_cond_broadcast(&notified);
    }
}

/* Call this before reaping, not after: it could swallow the notification of a job that ended in between. */
void aa_wakeup_clear(void) {
    char bytes[64];
    if (read(ends[0], bytes, sizeof bytes) > 0) pipe_has_byte = false;
}

void aa_wait_for_notification(uint64_t seen, int64_t timeout) {
    int64_t deadline = aa_now() + timeout;
    aa_lock(&lock);
    sleepers++;
    while (notifications == seen && aa_wait_until(&notified, &lock, deadline)) {}
    sleepers--;
    pthread_mutex_unlock(&lock);
}
