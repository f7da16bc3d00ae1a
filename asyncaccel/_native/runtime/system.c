/* Clocks, locks and threads. */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

#include "runtime.h"

#define NS_PER_SECOND 1000000000

int64_t aa_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

/* A yield that takes longer than this gave a whole time slice away. */
#define LOST_SLICE_NS 500000
/* For how long threads then sleep instead of yielding. */
#define CROWDED_NS 100000000

static _Atomic int64_t crowded_until, last_loss, last_long_job;
static atomic_int jobs_running, busy_cores;
static atomic_int own_cores = 1;

int aa_busy_cores(void) { return busy_cores; }
bool aa_are_cores_busy(void) { return busy_cores >= own_cores; }
void aa_set_own_cores(int cores) { own_cores = cores; }

void aa_forget_running_jobs(void) {
    jobs_running = 0;
    busy_cores = 0;
}

void aa_note_job_start(int cores) {
    jobs_running++;
    busy_cores += cores;
}

void aa_note_job_end(int cores, int64_t started, int64_t ended) {
    busy_cores -= cores;
    if (ended - started > AA_SPIN_NS) last_long_job = ended;
    jobs_running--;
}

/* If the core is shared with a process that never sleeps, each yield gives that process a time slice of milliseconds,
 * whereas a sleeping thread is woken at once. So when yields turn out slow, callers are told to sleep for a while. */
bool aa_spin_again(int64_t began, int64_t limit) {
    int64_t before = aa_now();
    if (before - began < AA_BUSY_NS) return true;
    if (before - began > limit || before < crowded_until) return false;
    sched_yield();
    int64_t after = aa_now();
    if (after - before > LOST_SLICE_NS && before > last_long_job && !jobs_running) {
        /* Any process that runs briefly can make one yield slow. Only a second, soon after, shows lasting competition. */
        int64_t previous = atomic_exchange(&last_loss, after);
        if (previous < before && before - previous < CROWDED_NS / 10) crowded_until = after + CROWDED_NS;
    }
    return true;
}

#ifdef __linux__
int aa_current_core(void) { return sched_getcpu(); }

void aa_leave_core(int core) {
    cpu_set_t allowed, others;
    if (core < 0 || core >= CPU_SETSIZE || sched_getaffinity(0, sizeof allowed, &allowed)) return;
    others = allowed;
    CPU_CLR(core, &others);
    if (CPU_COUNT(&others) && sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int aa_current_core(void) { return -1; }
void aa_leave_core(int core) { (void)core; }
#endif

/* Tries for a while before it blocks: our locks are held for nanoseconds, and sleeping on one costs both sides microseconds. */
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
