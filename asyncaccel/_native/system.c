/* Clocks, locks and threads. */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include "core.h"

#define NS_PER_SECOND 1000000000

int64_t aa_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

/* Our locks are held for nanoseconds, and sleeping on one costs both sides microseconds. */
void aa_lock(pthread_mutex_t *mutex) {
    for (int attempt = 0; attempt < 100; attempt++) {
        if (pthread_mutex_trylock(mutex) == 0) return;
        if (attempt >= 20) sched_yield();
    }
    pthread_mutex_lock(mutex);
}

void aa_init_condition(pthread_cond_t *condition) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool aa_wait_until(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t deadline) {
    struct timespec when = {deadline / NS_PER_SECOND, deadline % NS_PER_SECOND};
    return pthread_cond_timedwait(condition, mutex, &when) != ETIMEDOUT;
}

bool aa_start_thread(void *(*main)(void *), void *argument) {
    /* Signals such as Ctrl-C must interrupt Python's threads, so ours take only their own faults. */
    sigset_t blocked, previous;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    sigdelset(&blocked, SIGFPE);
    sigdelset(&blocked, SIGILL);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    pthread_t thread;
    bool started = pthread_create(&thread, NULL, main, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (started) pthread_detach(thread);
    return started;
}
