/* Jobs form a graph under one lock. No thread waits for a dependency: whoever ends a job readies its followers. */
#include <stdlib.h>

#include "requests.h"

struct aa_worker {
    aa_job *heap;
    atomic_int ready, suspended;
    int width, threads_per_job;
    int threads, looking, sleeping, wakeups; /* `looking` threads are awake and have no job */
    int64_t jobs; /* submitted, and not ended */
    int64_t rested_at; /* the submission number at the end of its last rest */
    bool released, last_job_was_tiny, is_driving;
    unsigned generation;
    pthread_cond_t woken;
    int prologue_length;
    aa_call prologue[AA_MAX_PROLOGUE];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(aa_job *) first_ended;
static aa_job *last_ended;
static int64_t submitted;
static _Atomic(aa_job *) first_light;
static aa_job *last_light;
static atomic_int running, runnable, drivers; /* `runnable` jobs are running, or ready to */
static atomic_bool halted;
static unsigned generation; /* counts forks */

/* A worker that keeps up with a loop of submissions slows that loop down. On the CPU each tiny job then moves the lock and the
 * jobs' cache lines between two cores, which costs more than the job; and a thread that waits for a device competes for the
 * driver's locks. So after LONG_RUN submissions with nobody waiting for a result, a worker that has caught up rests, and then
 * takes all that came meanwhile in one go. Any wait ends the rest. */
#define LONG_RUN 8
#define DEVICE_REST_NS 300000
#define TINY_JOB_NS 3000
/* At first a CPU worker rests by spinning, as waking it would delay the wait by more than the run has taken. But a spinner slows
 * down the submitter if the two share a physical core, so later it sleeps. */
#define VERY_LONG_RUN 64
#define CPU_SPINNING_REST_NS 40000
#define CPU_SLEEPING_REST_NS 100000
static _Alignas(AA_CACHE_LINE) struct {
    atomic_int count; /* stops at VERY_LONG_RUN */
    char padding[AA_CACHE_LINE - sizeof(atomic_int)]; /* a resting worker keeps reading it */
} since_wait;
static int notifying_jobs, resting;
static pthread_cond_t wait_expected;

static void *serve(void *worker);

static bool waits_for_device(const aa_worker *worker) { return worker->prologue_length > 0; }

static void destroy_if_unused(aa_worker *worker) {
    if (!worker->released || worker->threads || worker->jobs) return;
    pthread_cond_destroy(&worker->woken);
    free(worker);
}

static bool runs_first(const aa_job *a, const aa_job *b) {
    return a->priority != b->priority ? a->priority < b->priority : a->started < b->started;
}

/* Joins two skew heaps. */
static aa_job *meld(aa_job *a, aa_job *b) {
    aa_job *root = NULL, **link = &root;
    while (a && b) {
        if (runs_first(b, a)) {
            aa_job *swap = a;
            a = b, b = swap;
        }
        aa_job *rest = a->right;
        *link = a;
        a->right = a->left;
        link = &a->left;
        a = rest;
    }
    *link = a ? a : b;
    return root;
}

/* Gets one more thread to look for work, if there may be one. False if the worker has no thread and cannot get one. */
static bool call_thread(aa_worker *worker) {
    if (worker->ready < worker->looking) return true;
    if (worker->sleeping) {
        worker->sleeping--, worker->looking++, worker->wakeups++;
        pthread_cond_signal(&worker->woken);
    } else if (worker->threads < worker->width && aa_start_thread(serve, worker)) {
        worker->threads++, worker->looking++;
    }
    return worker->threads > 0;
}

static bool enqueue(aa_job *job) {
    aa_worker *worker = job->worker;
    if (!call_thread(worker)) return false;
    job->left = job->right = NULL;
    worker->heap = meld(worker->heap, job);
    worker->ready++;
    runnable++;
    return true;
}

static aa_program *program_of(const aa_job *job) { return (aa_program *)job->work.words; }

/* Posting a message takes less time than waking a thread, and must not wait behind a long kernel. */
static void enqueue_light(aa_job *job) {
    job->right = NULL;
    if (first_light) last_light->right = job;
    else first_light = job;
    last_light = job;
    runnable++;
}

static bool is_skipped(const aa_job *job) { return job->stopped && !job->essential; }

/* For a job whose dependencies have ended: true if a thread will run it, false if it is over already. */
static bool begin(aa_job *job) {
    if ((job->work.routine || job->is_program) && !is_skipped(job)) {
        if (job->is_program && !program_of(job)->steps[0].is_heavy) return enqueue_light(job), true;
        if (enqueue(job)) return true;
        job->error = AA_NO_THREAD;
    }
    job->started = job->ended = aa_now();
    return false;
}

/* Ends a job, and those after it that need no thread. True if the caller is to call aa_notify. */
static bool end(aa_job *job) {
    bool notify = false;
    for (job->left = NULL; job;) {
        aa_job *next = job->left;
        for (aa_edge *edge = job->followers; edge; edge = edge->next) {
            aa_job *follower = edge->job;
            follower->stopped |= job->stopped || job->error;
            if (--follower->unmet == 0 && !begin(follower)) follower->left = next, next = follower;
        }
        job->worker->jobs--;
        destroy_if_unused(job->worker);
        notify |= job->notifies || job->error;
        notifying_jobs -= job->notifies;
        job->right = NULL;
        job->status = job->error ? AA_FAILED : is_skipped(job) ? AA_SKIPPED : AA_SUCCEEDED;
        if (last_ended) last_ended->right = job;
        else first_ended = job;
        last_ended = job;
        job = next;
    }
    return notify;
}

/* ---- programs ---- */

static bool is_fully_busy(const aa_worker *worker) { return !worker->looking && !worker->sleeping && worker->threads == worker->width; }

/* For a program that has come to a heavy step. False if it cannot get a thread. */
static bool hand_to_worker(aa_job *job) {
    aa_worker *spare = program_of(job)->spare_worker;
    if (spare && program_of(job)->pass == 0 && is_fully_busy(job->worker)) job->worker->jobs--, job->worker = spare, spare->jobs++;
    return enqueue(job);
}

static void suspend(aa_job *job) {
    if (job->is_resumed) {
        job->is_resumed = false;
        enqueue_light(job);
        return;
    }
    job->is_suspended = true, job->worker->suspended++;
    if (job->followers && !job->worker->is_driving) call_thread(job->worker);
}

void aa_resume(aa_job *job) {
    aa_lock(&lock);
    if (job->is_suspended) {
        job->is_suspended = false, job->worker->suspended--;
        enqueue_light(job);
    } else {
        job->is_resumed = true; /* its thread has yet to suspend it */
    }
    pthread_mutex_unlock(&lock);
}

/* Runs a job that was taken from its heap or list, on a worker's thread if there is `scratch`. Called and left with the lock. */
static void run(aa_job *job, aa_scratch *scratch, int64_t error) {
    aa_worker *worker = job->worker;
    bool is_new = job->status == AA_WAITING, skipped = is_new && is_skipped(job);
    int threads = worker->threads_per_job, cores = waits_for_device(worker) ? 0 : threads;
    job->status = AA_RUNNING;
    running++;
    pthread_mutex_unlock(&lock);

    if (scratch) aa_note_job_start(cores);
    int64_t started = aa_now();
    if (skipped) error = 0;
    else if (job->is_program) error = aa_advance_program(program_of(job), threads, job->priority, scratch);
    else if (!error) error = aa_run(&job->work, threads, job->priority, scratch);
    int64_t ended = aa_now();
    if (scratch) aa_note_job_end(cores, started, ended);

    aa_lock(&lock);
    if (job->is_program && !skipped && is_new) program_of(job)->started = started;
    if (scratch) worker->looking++, worker->last_job_was_tiny = ended - started < TINY_JOB_NS;
    bool notify = false;
    if (job->is_program && error == AA_SUSPENDED) {
        suspend(job);
    } else if (!job->is_program || error != AA_NEEDS_WORKER || !hand_to_worker(job)) {
        job->started = job->is_program && !skipped ? program_of(job)->started : started;
        job->error = job->is_program && error == AA_NEEDS_WORKER ? AA_NO_THREAD : error, job->ended = ended;
        notify = end(job);
    }
    running--;
    runnable--;
    if (notify) {
        pthread_mutex_unlock(&lock);
        aa_notify();
        aa_lock(&lock);
    }
}

/* Called and left with the lock held. */
static void run_light_jobs(void) {
    /* A job may call MPI, which resumes others and comes here again. Those are left to the outer loop, or the stack would grow
     * with the length of the chain. */
    static _Thread_local bool is_at_it;
    if (is_at_it) return;
    is_at_it = true;
    for (aa_job *job; !halted && (job = first_light);) {
        first_light = job->right;
        run(job, NULL, 0);
    }
    is_at_it = false;
}

bool aa_has_light_jobs(void) { return first_light != NULL; }

void aa_run_light_jobs(void) {
    if (!first_light) return;
    aa_lock(&lock);
    run_light_jobs();
    pthread_mutex_unlock(&lock);
}

bool aa_is_driven(void) { return drivers > 0; }

/* Sleeps until it is called or until `deadline`, and says whether it was called. Needs the lock. */
static bool sleep_until(aa_worker *worker, int64_t deadline) {
    worker->looking--, worker->sleeping++;
    while (!worker->wakeups && !worker->released && aa_wait_until(&worker->woken, &lock, deadline)) {}
    if (worker->wakeups) return worker->wakeups--, true;
    worker->sleeping--, worker->looking++;
    return false;
}

static bool must_drive(const aa_worker *worker) { return worker->suspended && !worker->ready && !halted; }

/* A worker that has nothing to do but wait for requests polls them itself. Called and left with the lock held. */
static void drive(aa_worker *worker) {
    worker->is_driving = true, drivers++;
    for (int64_t began = aa_now(), pause = 0; must_drive(worker);) {
        pthread_mutex_unlock(&lock);
        for (pause = 0; !pause && must_drive(worker);) {
            aa_poll_requests(true);
            if (must_drive(worker) && !(pause = aa_poll_pause())) aa_share_core(began);
        }
        aa_lock(&lock);
        if (must_drive(worker)) sleep_until(worker, aa_now() + pause);
    }
    worker->is_driving = false, drivers--;
}

/* ---- a worker's threads ---- */

static bool nobody_waits(void) { return since_wait.count >= LONG_RUN && !notifying_jobs; }

static void rest_if_nobody_waits(aa_worker *worker) {
    bool is_cpu = !waits_for_device(worker);
    if (worker->heap->is_program) return; /* nobody waits here, but another rank may wait for its message */
    if (!nobody_waits() || worker->heap->started < worker->rested_at || (is_cpu && !worker->last_job_was_tiny)) return;
    bool spins = is_cpu && since_wait.count < VERY_LONG_RUN;
    int64_t began = aa_now(), deadline = began + (spins ? CPU_SPINNING_REST_NS : is_cpu ? CPU_SLEEPING_REST_NS : DEVICE_REST_NS);
    if (spins) {
        pthread_mutex_unlock(&lock);
        while (since_wait.count >= LONG_RUN && aa_spin_again(began, CPU_SPINNING_REST_NS)) {}
        aa_lock(&lock);
    }
    resting++;
    while (nobody_waits() && aa_now() < deadline && aa_wait_until(&wait_expected, &lock, deadline)) {}
    resting--;
    worker->rested_at = submitted;
}

/* Called and left with the lock held. False if the thread is to exit. */
static bool wait_for_job(aa_worker *worker) {
retry:
    while (!worker->heap && !worker->released) {
        if (must_drive(worker) && !worker->is_driving) {
            drive(worker);
            continue;
        }
        pthread_mutex_unlock(&lock);
        for (int64_t began = aa_now(); !worker->ready && aa_spin_again(began, AA_SPIN_NS);) {}
        aa_lock(&lock);
        if (worker->heap || (must_drive(worker) && !worker->is_driving)) continue;
        if (!sleep_until(worker, aa_now() + AA_RETIRE_NS)) return false;
    }
    if (worker->heap) {
        rest_if_nobody_waits(worker);
        if (!worker->heap) goto retry; /* another of its threads has taken the job */
    }
    return worker->heap && !halted;
}

static void *serve(void *argument) {
    aa_worker *worker = argument;
    aa_scratch scratch = {0};
    int64_t prologue_error = 0;
    for (int k = 0; k < worker->prologue_length && !prologue_error; k++) {
        aa_call call = worker->prologue[k];
        int value = (int)(intptr_t)call.argument;
        prologue_error = call.function(call.by_reference ? &value : call.argument);
    }
    aa_lock(&lock);
    while (wait_for_job(worker)) {
        aa_job *job = worker->heap;
        worker->heap = meld(job->left, job->right);
        worker->ready--;
        worker->looking--;
        run(job, &scratch, prologue_error);
        run_light_jobs();
    }
    worker->threads--, worker->looking--;
    destroy_if_unused(worker);
    pthread_mutex_unlock(&lock);
    free(scratch.bytes);
    return NULL;
}

aa_worker *aa_worker_new(int width, int threads, const aa_call *prologue, int prologue_length) {
    aa_worker *worker = calloc(1, sizeof *worker);
    if (!worker) return NULL;
    worker->width = width;
    worker->threads_per_job = threads;
    worker->generation = generation;
    worker->prologue_length = prologue_length;
    for (int k = 0; k < prologue_length; k++) worker->prologue[k] = prologue[k];
    aa_init_condition(&worker->woken);
    return worker;
}

void aa_worker_set_threads(aa_worker *worker, int threads) {
    aa_lock(&lock);
    worker->threads_per_job = threads;
    pthread_mutex_unlock(&lock);
}

bool aa_worker_is_inherited(const aa_worker *worker) { return worker->generation != generation; }

void aa_worker_release(aa_worker *worker) {
    if (aa_worker_is_inherited(worker)) return;
    aa_lock(&lock);
    worker->released = true;
    pthread_cond_broadcast(&worker->woken);
    destroy_if_unused(worker);
    pthread_mutex_unlock(&lock);
}

void aa_submit(aa_job *job, aa_edge *edges, int64_t edge_count) {
    aa_lock(&lock);
    job->started = submitted++;
    job->worker->jobs++;
    if (since_wait.count < VERY_LONG_RUN) since_wait.count++;
    for (aa_edge *edge = edges; edge < edges + edge_count; edge++) {
        aa_job *earlier = edge->job;
        if (aa_has_ended(earlier)) {
            job->stopped |= earlier->stopped || earlier->error;
        } else {
            *edge = (aa_edge){job, earlier->followers};
            earlier->followers = edge;
            job->unmet++;
            if (earlier->is_suspended && !earlier->worker->is_driving) call_thread(earlier->worker);
        }
    }
    bool notify = !job->unmet && !begin(job) && end(job);
    pthread_mutex_unlock(&lock);
    if (notify) aa_notify();
}

void aa_expect_wait(void) {
    if (!since_wait.count || atomic_exchange(&since_wait.count, 0) < LONG_RUN) return;
    aa_lock(&lock);
    if (resting) pthread_cond_broadcast(&wait_expected);
    pthread_mutex_unlock(&lock);
}

void aa_notify_on_completion(aa_job *job) {
    aa_lock(&lock);
    bool notify = !job->notifies && aa_has_ended(job);
    notifying_jobs += !job->notifies && !notify;
    job->notifies = true;
    pthread_mutex_unlock(&lock);
    aa_expect_wait();
    if (notify) aa_notify();
}

bool aa_withdraw(aa_job *job) {
    aa_lock(&lock);
    bool withdrawn = job->status == AA_WAITING && !job->essential;
    job->stopped |= withdrawn;
    pthread_mutex_unlock(&lock);
    return withdrawn;
}

void aa_stop_following(aa_job *job, aa_job *earlier) {
    aa_lock(&lock);
    bool notify = false;
    if (job->unmet && is_skipped(job) && !aa_has_ended(earlier)) {
        aa_edge **link = &earlier->followers;
        while (*link && (*link)->job != job) link = &(*link)->next;
        if (*link) *link = (*link)->next, notify = !--job->unmet && !begin(job) && end(job);
    }
    pthread_mutex_unlock(&lock);
    if (notify) aa_notify();
}

bool aa_has_ended_jobs(void) { return first_ended != NULL; }

bool aa_has_runnable_jobs(void) { return runnable > 0; }

aa_job *aa_reap(void) {
    if (!first_ended) return NULL;
    aa_lock(&lock);
    aa_job *jobs = first_ended;
    first_ended = last_ended = NULL;
    pthread_mutex_unlock(&lock);
    return jobs;
}

bool aa_halt(int64_t timeout) {
    aa_lock(&lock);
    halted = true;
    pthread_mutex_unlock(&lock);
    for (int64_t deadline = aa_now() + timeout; running && aa_now() < deadline;)
        aa_wait_for_notification(aa_notifications(), 1000000);
    return !running;
}

bool aa_is_halted(void) { return halted; }

void aa_worker_reset(void) {
    pthread_mutex_init(&lock, NULL);
    first_ended = last_ended = NULL;
    first_light = NULL;
    running = runnable = drivers = 0;
    aa_forget_running_jobs();
    notifying_jobs = resting = 0;
    aa_init_condition(&wait_expected);
    generation++;
}
