/* Stresses the native runtime without Python; `make sanitize` runs it under the sanitizers.
 *
 * Jobs read their predecessors' plain, non-atomic results, so a hole in the ordering is a data race.
 */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "runtime.h"

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()

enum { WORKERS = 5, MOST_BEFORE = 3, SUBMITTERS = 3, NODES = 400, ROUNDS = 40 };

typedef struct node {
    aa_job job; /* first, so that a reaped job is its node */
    aa_edge edges[MOST_BEFORE];
    struct node *before[MOST_BEFORE];
    int before_count;
    bool fails, withdrawn, stopped;
    int64_t total;
    atomic_bool reaped;
} node;

static int64_t add_indices(const void *words, int64_t begin, int64_t end, void *partial) {
    const node *self = words;
    for (int k = 0; k < self->before_count && !self->job.essential; k++) CHECK(self->before[k]->total >= 0);
    int64_t sum = 0;
    for (int64_t index = begin; index < end; index++) sum += index;
    *(int64_t *)partial = sum;
    return self->fails;
}

static int64_t add_partials(const void *words, int64_t chunks, int64_t stride, void *partials) {
    node *self = (node *)words;
    self->total = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++) self->total += *(int64_t *)((char *)partials + chunk * stride);
    return 0;
}

static aa_routine summing = {add_indices, add_partials, sizeof(int64_t), -1, false};
static aa_worker *workers[WORKERS];
static pthread_mutex_t reaping = PTHREAD_MUTEX_INITIALIZER; /* stands in for the graph's lock */

static void pause_for(long microseconds) { nanosleep(&(struct timespec){0, microseconds * 1000}, NULL); }

static void check_outcome(node *self) {
    bool stopped = self->withdrawn;
    for (int k = 0; k < self->before_count; k++) {
        CHECK(self->before[k]->reaped);
        stopped |= self->before[k]->stopped;
    }
    self->stopped = stopped || self->job.status == AA_FAILED;
    if (stopped && !self->job.essential) {
        CHECK(self->job.status == AA_SKIPPED && self->total < 0);
    } else if (self->fails) {
        CHECK(self->job.status == AA_FAILED);
    } else {
        int64_t count = self->job.work.count;
        CHECK(self->job.status == AA_SUCCEEDED && self->total == count * (count - 1) / 2);
    }
}

static void reap(void) {
    pthread_mutex_lock(&reaping);
    for (aa_job *job = aa_reap(), *next; job; job = next) {
        next = job->right;
        check_outcome((node *)job);
        ((node *)job)->reaped = true;
    }
    pthread_mutex_unlock(&reaping);
}

/* A lost notification would show as a wait of seconds. Only one thread may clear the pipe and sleep on it. */
static void wait_for(node *awaited, bool as_event_loop) {
    aa_notify_on_completion(&awaited->job);
    for (;;) {
        if (as_event_loop) aa_wakeup_clear();
        uint64_t seen = aa_notifications();
        reap();
        if (awaited->reaped) return;
        if (as_event_loop) {
            CHECK(poll(&(struct pollfd){aa_wakeup_descriptor(), POLLIN, 0}, 1, 30000) == 1);
        } else {
            aa_wait_for_notification(seen, 30000000000);
            CHECK(aa_notifications() != seen);
        }
    }
}

static void submit(node *self, node *earlier, int earlier_count, unsigned *seed) {
    int64_t count = rand_r(seed) % 8 ? 1 + rand_r(seed) % 100 : 50000;
    self->total = -1;
    self->fails = rand_r(seed) % 150 == 0;
    self->before_count = earlier_count ? rand_r(seed) % (MOST_BEFORE + 1) : 0;
    for (int k = 0; k < self->before_count; k++) {
        self->before[k] = &earlier[earlier_count - 1 - rand_r(seed) % (earlier_count < 6 ? earlier_count : 6)];
        self->edges[k].job = &self->before[k]->job;
    }
    self->job = (aa_job){
        .work = {.routine = &summing, .words = self, .count = count, .grain = rand_r(seed) % 4 ? 0 : 37},
        .worker = workers[rand_r(seed) % WORKERS],
        .priority = rand_r(seed) % 3,
        .essential = rand_r(seed) % 20 == 0,
    };
    pthread_mutex_lock(&reaping);
    aa_submit(&self->job, self->edges, self->before_count);
    if (rand_r(seed) % 100 == 0) self->withdrawn = aa_withdraw(&self->job);
    pthread_mutex_unlock(&reaping);
}

static void *run_random_graphs(void *number) {
    unsigned seed = (unsigned)(uintptr_t)number;
    for (int round = 0; round < ROUNDS; round++) {
        node *nodes = calloc(NODES, sizeof *nodes);
        for (int k = 0; k < NODES; k++) {
            submit(&nodes[k], nodes, k, &seed);
            if (rand_r(&seed) % 90 == 0) aa_expect_wait();
            if (rand_r(&seed) % 60 == 0) pause_for(rand_r(&seed) % 200); /* around when threads fall asleep */
        }
        for (int k = NODES - 1; k >= 0; k--) wait_for(&nodes[k], number == 0);
        pthread_mutex_lock(&reaping);
        free(nodes);
        pthread_mutex_unlock(&reaping);
    }
    return NULL;
}

static void submit_chain(node *nodes, int count, aa_worker *worker) {
    for (int k = 0; k < count; k++) {
        nodes[k] = (node){.total = -1, .before_count = k > 0, .before = {k ? &nodes[k - 1] : NULL}};
        nodes[k].edges[0].job = k ? &nodes[k - 1].job : NULL;
        nodes[k].job = (aa_job){.work = {.routine = &summing, .words = &nodes[k], .count = 20000}, .worker = worker};
        aa_submit(&nodes[k].job, nodes[k].edges, nodes[k].before_count);
    }
}

static int do_nothing(void *argument) { return argument != NULL; }

int main(void) {
    static node nodes[2000];
    aa_worker_reset();
    aa_pool_reset();
    CHECK(aa_wakeup_open());
    /* With a prologue it stands for a callback thread, which rests while nothing is waited for. */
    for (int k = 0; k < WORKERS; k++)
        workers[k] = aa_worker_new(1 + k % 3, 1 + k % 4, &(aa_call){do_nothing, NULL, false}, k == 0);
    pthread_t submitters[SUBMITTERS];
    for (uintptr_t k = 0; k < SUBMITTERS; k++) pthread_create(&submitters[k], NULL, run_random_graphs, (void *)k);
    for (int k = 0; k < SUBMITTERS; k++) pthread_join(submitters[k], NULL);

    /* Workers come and go while their threads spin or sleep. */
    for (int round = 0; round < 200; round++) {
        aa_worker *worker = aa_worker_new(2, 2, NULL, 0);
        submit_chain(nodes, 3, worker);
        wait_for(&nodes[2], true);
        pause_for(round % 100);
        aa_worker_release(worker);
    }

    /* Threads that have retired are started again. */
    aa_wait_for_notification(aa_notifications(), AA_RETIRE_NS + AA_RETIRE_NS / 10);
    submit_chain(nodes, 3, workers[3]);
    wait_for(&nodes[2], false);

    /* Shutting down with work pending ends what runs, and starts nothing more. */
    submit_chain(nodes, 2000, workers[3]);
    CHECK(aa_halt(30000000000));
    reap();
    pause_for(20000);
    CHECK(!aa_has_ended_jobs());
    puts("native stress test passed");
    return 0;
}
