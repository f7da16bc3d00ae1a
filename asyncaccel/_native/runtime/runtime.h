/* The part of asyncaccel that runs without the GIL. Needs C11 and POSIX threads, and not Python. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define AA_CACHE_LINE 64

/* How long an idle thread polls for work before it sleeps. */
#define AA_SPIN_NS 50000
/* For how much of that it keeps its core, rather than yield it between polls. */
#define AA_BUSY_NS 1500
/* How long it sleeps before it exits. */
#define AA_RETIRE_NS INT64_C(2000000000)

/* The runtime's own error codes. A routine may return any other; 0 is success. */
#define AA_NO_THREAD INT64_MIN
#define AA_NO_MEMORY (INT64_MIN + 1)
#define AA_WITHDRAWN (INT64_MIN + 2)
#define AA_KERNEL_FAILED (INT64_MIN + 8)

/* ---- system.c ---- */

int64_t aa_now(void);
/* One pause in a wait that has spun since `began`. False once it is time to sleep instead. */
bool aa_spin_again(int64_t began, int64_t limit);
/* aa_spin_again takes a slow yield to mean that other programs compete for the core. But one of our own jobs makes a yield slow
 * too, so these record when any is running. */
void aa_note_job_start(int cores);
void aa_note_job_end(int cores, int64_t started, int64_t ended);
void aa_forget_running_jobs(void);
/* How many cores the running jobs would use. */
int aa_busy_cores(void);
/* Whether that is all of this process's share. */
bool aa_are_cores_busy(void);
void aa_set_own_cores(int);
/* The calling thread's core, and a move to any other. Outside Linux they give -1 and do nothing. */
int aa_current_core(void);
void aa_leave_core(int core);
void aa_lock(pthread_mutex_t *);
void aa_init_condition(pthread_cond_t *);
/* False once `deadline`, on the clock of aa_now, has passed. */
bool aa_wait_until(pthread_cond_t *, pthread_mutex_t *, int64_t deadline);
bool aa_start_thread(void *(*main)(void *), void *argument);

/* ---- wakeup.c: tells event loops and blocked threads that there is something to reap ---- */

bool aa_wakeup_open(void);
int aa_wakeup_descriptor(void);
void aa_notify(void);
void aa_wakeup_clear(void);
uint64_t aa_notifications(void);
/* Sleeps until aa_notifications() exceeds `seen`, or for `timeout` nanoseconds. */
void aa_wait_for_notification(uint64_t seen, int64_t timeout);

/* ---- parallel_for.c: runs one index range on the shared pool of threads ---- */

/* If a routine merges, each chunk is one call with a `partial` of its own. Those of all phases follow one another, each
 * rounded up to whole cache lines; a scan's second phase reads those of its first. */
typedef int64_t (*aa_chunk_fn)(const void *words, int64_t begin, int64_t end, void *partial);
typedef int64_t (*aa_merge_fn)(const void *words, int64_t chunks, int64_t stride, void *partials);

typedef struct {
    aa_chunk_fn chunk;
    aa_merge_fn merge; /* reductions only */
    int64_t partial_bytes;
    _Atomic float ns_per_index; /* as last measured; negative before the first run */
    bool gives_records;         /* its errors, but for AA_NO_MEMORY, are the addresses of failure records from malloc */
} aa_routine;

/* Only a job's first error is reported. The records of others may hold objects that only Python can free, so they wait in a list. */
void aa_drop_error(const aa_routine *, int64_t error);
int64_t *aa_take_late_records(void);

typedef struct {
    aa_routine *routine; /* NULL for a marker, which runs nothing and only orders other work */
    const void *words;
    const int64_t *phases; /* if given, `count` + 1 boundaries of ranges that run one after another */
    int64_t count, grain;
} aa_work;

typedef struct {
    char *bytes;
    int64_t size;
} aa_scratch;

int64_t aa_run(const aa_work *, int threads, int priority, aa_scratch *);
/* Calls the routine, and keeps MPI moving meanwhile. */
int64_t aa_run_chunk(const aa_work *, int64_t begin, int64_t end, void *partial);
void aa_pool_reset(void);
int64_t aa_chunk_size(const aa_work *, int64_t count, int threads);

/* A request for threads of the pool. Each that comes calls `join`; the first to return closes the request. */
typedef struct aa_helper_request {
    void (*join)(struct aa_helper_request *, int arrival);
    int priority, wanted, joined;
    atomic_int helpers;
    atomic_bool is_open;
    struct aa_helper_request *next;
    int leaders_core;
} aa_helper_request;

/* Asks for helpers until `wanted` of them have joined. May be repeated. */
void aa_call_helpers(aa_helper_request *);
/* Returns once all have left. */
void aa_dismiss_helpers(aa_helper_request *);
/* Whether a more urgent request is open, so that a helper working at `priority` should go back to the pool. */
bool aa_helpers_needed_before(int priority);

/* ---- worker.c: starts each job when the jobs before it have ended ---- */

enum aa_status { AA_WAITING, AA_RUNNING, AA_SUCCEEDED, AA_FAILED, AA_SKIPPED };

typedef struct aa_worker aa_worker;
typedef struct aa_job aa_job;

/* Room for one dependency. It belongs to the later job and is linked into the earlier one's list. */
typedef struct aa_edge {
    aa_job *job;
    struct aa_edge *next;
} aa_edge;

struct aa_job {
    aa_work work;
    aa_worker *worker;
    aa_edge *followers;
    aa_job *left, *right; /* in the worker's heap while ready; `right` links the ended jobs */
    int64_t error;
    int64_t started, ended; /* `started` is the submission number until the job runs */
    int32_t priority, unmet;
    _Atomic uint8_t status;
    bool essential; /* runs even after a failure, and still passes the failure on */
    bool stopped;   /* withdrawn, or downstream of a failure */
    bool notifies;  /* its end calls aa_notify, as that of a failed job always does */
    bool is_program; /* `work.words` is an aa_program; see requests.h */
    bool is_suspended, is_resumed;
};

/* `int function(void *argument)`, called by each of a worker's threads as it starts. */
typedef struct {
    int (*function)(void *);
    void *argument;
    bool by_reference; /* pass the address of an int with the argument's value instead */
} aa_call;

#define AA_MAX_PROLOGUE 4

/* Runs up to `width` jobs at once and splits each over up to `threads`. Threads start on demand. With a prologue its
 * jobs are taken to be waits for a device, and `width` must be 1. */
aa_worker *aa_worker_new(int width, int threads, const aa_call *prologue, int prologue_length);
void aa_worker_set_threads(aa_worker *, int threads);
/* Whether it was made before a fork, so that its threads are in another process. */
bool aa_worker_is_inherited(const aa_worker *);
/* It is freed once its jobs have ended. */
void aa_worker_release(aa_worker *);

/* On entry `edges[k].job` are the earlier jobs. The job and the edges must live until it is reaped. */
void aa_submit(aa_job *, aa_edge *edges, int64_t edge_count);
void aa_notify_on_completion(aa_job *);
/* Call before waiting for a job without aa_notify_on_completion, so that workers stop delaying their waits for devices. */
void aa_expect_wait(void);
bool aa_withdraw(aa_job *);
/* If the job has been withdrawn, it need not wait for `earlier` any more. */
void aa_stop_following(aa_job *, aa_job *earlier);
/* Takes the ended jobs, linked through `right`, each after those it depended on. */
aa_job *aa_reap(void);
bool aa_has_ended_jobs(void);
/* Whether any job is running or only lacks a thread, as opposed to waiting for a peer. */
bool aa_has_runnable_jobs(void);
/* For a program whose wait is over. */
void aa_resume(aa_job *);
/* Programs' light steps are run by whichever thread makes them ready, which must call this. It may call MPI. */
bool aa_has_light_jobs(void);
void aa_run_light_jobs(void);
/* Whether a worker is polling requests, so that nobody else has to. */
bool aa_is_driven(void);
/* Starts no more jobs; true if the running ones end within `timeout` nanoseconds. */
bool aa_halt(int64_t timeout);
bool aa_is_halted(void);
/* Must come first, and again in a forked child, which has none of the threads. */
void aa_worker_reset(void);

static inline bool aa_has_ended(aa_job *job) { return atomic_load(&job->status) > AA_RUNNING; }

/* ---- signals.c: keeps signals from interrupting a change of the task graph ---- */

bool aa_knows_pythons_handler(void);
bool aa_has_plain_handler(int number);
/* The caller vouches that Python handles this signal now. */
void aa_learn_pythons_handler(int number);
void aa_defer_signal(int number);
void aa_restore_signals(void);
/* These nest. The last release gives the signals that came meanwhile: the lowest bit is number 1. */
void aa_hold_signals(void);
uint64_t aa_release_signals(void);
void aa_signals_reset(void);
uint64_t aa_interrupts(void);

/* ---- routines.c ---- */

int64_t aa_copy(const void *words, int64_t begin, int64_t end, void *partial);
/* The same, but each item is combined into its destination. */
int64_t aa_accumulate(const void *words, int64_t begin, int64_t end, void *partial);

typedef struct {
    int (*query)(void *), (*wait)(void *);
    void *handle;
    int64_t not_ready;
    int64_t *failure; /* if given, a word that the awaited work sets if it fails */
} aa_await_words;

int64_t aa_await_handle(const void *words, int64_t begin, int64_t end, void *partial);
