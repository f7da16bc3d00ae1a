/* Runs a graph of routines pass after pass. Whoever ends a node goes on with one that this makes ready,
 * and leaves the others to the crew; whoever ends a pass begins the next.
 */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

#define NO_NODE (-1)
/* A job shorter than this is over before a sleeping helper has come. */
#define WORTH_WAKING_NS 20000
/* Reading the clock around every range slows short ones down, so only some of their passes are measured. */
#define MEASURE_EVERY 16
#define LONG_RANGE_NS 10000

typedef struct {
    aa_work work;
    aa_range *ranges;
    int32_t *followers;
    char *partials;
    int64_t range_count, chunks, stride;
    int32_t priority, earlier_count, follower_count;
    _Alignas(AA_CACHE_LINE) atomic_int unmet;
} node;

struct aa_program {
    aa_crew crew; /* first, so that a crew is its program */
    node *nodes;
    int32_t *ready; /* a binary heap of `crew.ready_nodes` positions */
    int32_t *roots;
    int32_t node_count, root_count, sink_count;
    int64_t range_count;
    bool has_priorities, worth_waking, measuring, was_stopped;
    aa_passes *passes;

    _Alignas(AA_CACHE_LINE) atomic_int sinks_left;
    int64_t passes_begun, pass_began, pass_ns;
};

static bool runs_first(const aa_program *program, int32_t a, int32_t b) {
    if (!program->has_priorities) return a < b;
    int32_t one = program->nodes[a].priority, other = program->nodes[b].priority;
    return one != other ? one < other : a < b;
}

static void lock_ready(aa_program *program) {
    for (aa_spin spin = {0}; atomic_exchange_explicit(&program->crew.ready_locked, true, memory_order_acquire);)
        if (!aa_spin_once(&spin)) sched_yield();
}

static void unlock_ready(aa_program *program) { atomic_store_explicit(&program->crew.ready_locked, false, memory_order_release); }

static void push_ready(aa_program *program, int32_t position) {
    int32_t *heap = program->ready;
    lock_ready(program);
    int32_t at = program->crew.ready_nodes++;
    for (; at && runs_first(program, position, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = position;
    unlock_ready(program);
}

static int32_t pop_ready(aa_program *program) {
    if (!program->crew.ready_nodes) return NO_NODE;
    int32_t *heap = program->ready, first = NO_NODE;
    lock_ready(program);
    int32_t count = program->crew.ready_nodes - 1;
    if (count >= 0) {
        atomic_store_explicit(&program->crew.ready_nodes, count, memory_order_relaxed);
        int32_t last = heap[count], at = 0;
        first = heap[0];
        for (int32_t child; (child = 2 * at + 1) < count; at = child) {
            child += child + 1 < count && runs_first(program, heap[child + 1], heap[child]);
            if (!runs_first(program, heap[child], last)) break;
            heap[at] = heap[child];
        }
        heap[at] = last;
    }
    unlock_ready(program);
    return first;
}

/* Counts an ended node off for each of `positions`, and gives the one that the caller is to run. */
static int32_t release(aa_program *program, const int32_t *positions, int32_t count) {
    int32_t kept = NO_NODE;
    bool pushed = false;
    for (int32_t k = 0; k < count; k++) {
        int32_t position = positions[k];
        node *follower = &program->nodes[position];
        if (follower->earlier_count > 1) {
            if (--follower->unmet) continue;
            atomic_store_explicit(&follower->unmet, follower->earlier_count, memory_order_relaxed);
        }
        if (kept == NO_NODE) kept = position;
        else push_ready(program, position), pushed = true;
    }
    if (kept != NO_NODE && program->has_priorities && program->crew.ready_nodes) {
        push_ready(program, kept), pushed = true;
        kept = pop_ready(program);
    }
    if (pushed) aa_crew_call(&program->crew, true);
    return kept;
}

static int32_t begin_pass(aa_program *program) {
    int64_t now = aa_now();
    if (program->pass_began) program->pass_ns = now - program->pass_began;
    program->pass_began = now;

    _Atomic int64_t *passes_left = &program->passes->left;
    int64_t left = *passes_left;
    while (left > 0 && !atomic_compare_exchange_weak(passes_left, &left, left - 1)) {}
    if (left <= 0 || aa_is_halted()) {
        aa_crew_stop(&program->crew, left ? AA_WITHDRAWN : 0, NO_NODE);
        return NO_NODE;
    }
    /* The first pass runs on cold caches, so the second is measured too. */
    bool measuring = program->passes_begun < 2 || program->passes_begun % MEASURE_EVERY == 0 ||
                     program->pass_ns > LONG_RANGE_NS * program->range_count;
    if (measuring != program->measuring) program->measuring = measuring; /* all threads read its cache line */
    program->passes_begun++;
    program->passes->not_begun = left - 1;
    atomic_store_explicit(&program->sinks_left, program->sink_count, memory_order_relaxed);
    return release(program, program->roots, program->root_count);
}

static int32_t run_node(aa_program *program, int seat, int32_t position) {
    aa_crew *crew = &program->crew;
    node *self = &program->nodes[position];
    for (int64_t k = 0; k < self->range_count; k++)
        aa_crew_run(crew, seat, &self->ranges[k], program->measuring, program->worth_waking);
    aa_merge_fn merge = self->work.routine ? self->work.routine->merge : NULL;
    if (merge && !crew->over) {
        int64_t error = merge(self->work.words, self->chunks, self->stride, self->partials);
        if (error) aa_crew_stop(crew, error, position);
    }
    if (crew->over) return NO_NODE;
    if (self->follower_count) return release(program, self->followers, self->follower_count);
    return program->sink_count == 1 || --program->sinks_left == 0 ? begin_pass(program) : NO_NODE;
}

static void serve(aa_program *program, int seat, int32_t position) {
    uint64_t seen_offer = 0;
    do {
        while (position != NO_NODE || (position = pop_ready(program)) != NO_NODE) position = run_node(program, seat, position);
    } while (aa_crew_wait(&program->crew, seat, &seen_offer));
}

static void join_crew(aa_team *request, int arrival) {
    (void)arrival;
    aa_program *program = (aa_program *)request;
    int seat = aa_crew_sit(&program->crew);
    serve(program, seat, NO_NODE);
    aa_crew_leave(&program->crew, seat);
}

int64_t aa_run_passes(const void *words, int64_t begin, int64_t end, void *partial) {
    (void)begin, (void)end, (void)partial;
    aa_passes *passes = *(aa_passes *const *)words;
    aa_program *program = passes->program;
    aa_crew *crew = &program->crew;
    for (int32_t k = 0; program->was_stopped && k < program->node_count; k++)
        program->nodes[k].unmet = program->nodes[k].earlier_count;
    crew->request = (aa_team){.join = join_crew, .priority = passes->priority, .wanted = crew->size - 1};
    crew->over = false;
    crew->error = 0;
    crew->ready_nodes = 0;
    pthread_mutex_init(&crew->lock, NULL);
    aa_init_condition(&crew->woken);
    program->passes = passes, program->pass_began = 0;
    program->worth_waking = !program->pass_ns || passes->left > WORTH_WAKING_NS / program->pass_ns;

    serve(program, 0, begin_pass(program));

    aa_dismiss_helpers(&crew->request);
    pthread_cond_destroy(&crew->woken);
    pthread_mutex_destroy(&crew->lock);
    program->was_stopped = crew->error != 0;
    passes->failed_node = crew->failed_node;
    return crew->error;
}

bool aa_withdraw_passes(aa_passes *passes) {
    int64_t left = passes->left;
    while (left > 0 && !atomic_compare_exchange_weak(&passes->left, &left, -1)) {}
    return left > 0;
}

/* ---- building ---- */

static void *aligned_zeros(size_t size) {
    size = (size / AA_CACHE_LINE + 1) * AA_CACHE_LINE;
    void *memory = aligned_alloc(AA_CACHE_LINE, size);
    return memory ? memset(memory, 0, size) : NULL;
}

static bool cut_into_ranges(node *self, int32_t position, int threads) {
    const aa_work *work = &self->work;
    if (!work->routine) return true;
    const int64_t whole[] = {0, work->count};
    const int64_t *bounds = work->phases ? work->phases : whole;
    int64_t phase_count = work->phases ? work->count : 1;
    if (!(self->ranges = calloc((size_t)phase_count + 1, sizeof(aa_range)))) return false;
    self->stride = (work->routine->partial_bytes + AA_CACHE_LINE - 1) / AA_CACHE_LINE * AA_CACHE_LINE;
    for (int64_t phase = 0; phase < phase_count; phase++) {
        int64_t count = bounds[phase + 1] - bounds[phase];
        if (!count) continue;
        int64_t size = aa_chunk_size(work, count, threads), chunks = (count - 1) / size + 1;
        self->ranges[self->range_count++] =
            (aa_range){work, bounds[phase], bounds[phase + 1], size, chunks, NULL, self->stride, position, -1};
        self->chunks += chunks;
    }
    if (!work->routine->merge) return true;
    char *partials = self->partials = aligned_zeros((size_t)(self->chunks * self->stride));
    for (int64_t k = 0; partials && k < self->range_count; k++) {
        self->ranges[k].partials = partials;
        partials += self->ranges[k].chunks * self->stride;
    }
    return partials != NULL;
}

static bool add_nodes(aa_program *program, const aa_node_plan *plans, int32_t count, int threads) {
    program->node_count = count;
    for (int32_t k = 0; k < count; k++)
        for (int32_t edge = 0; edge < plans[k].earlier_count; edge++) program->nodes[plans[k].earlier[edge]].follower_count++;
    for (int32_t k = 0; k < count; k++) {
        node *self = &program->nodes[k];
        self->work = plans[k].work, self->priority = plans[k].priority;
        self->unmet = self->earlier_count = plans[k].earlier_count;
        self->followers = calloc((size_t)self->follower_count + 1, sizeof(int32_t));
        if (!self->followers || !cut_into_ranges(self, k, threads)) return false;
        program->range_count += self->range_count;
        program->sink_count += !self->follower_count;
        program->has_priorities |= self->priority != plans[0].priority;
        if (!self->earlier_count) program->roots[program->root_count++] = k;
        self->follower_count = 0; /* counted again as they are entered */
        for (int32_t edge = 0; edge < self->earlier_count; edge++) {
            node *earlier = &program->nodes[plans[k].earlier[edge]];
            earlier->followers[earlier->follower_count++] = k;
        }
    }
    return true;
}

aa_program *aa_program_new(const aa_node_plan *plans, int32_t count, int threads, int crew_size) {
    aa_program *program = aligned_zeros(sizeof *program);
    if (!program) return NULL;
    program->nodes = aligned_zeros((size_t)count * sizeof(node));
    program->roots = aligned_zeros((size_t)count * sizeof(int32_t));
    program->ready = aligned_zeros((size_t)count * sizeof(int32_t));
    if (program->nodes && program->roots && program->ready && aa_crew_init(&program->crew, crew_size, threads) &&
        add_nodes(program, plans, count, threads))
        return program;
    aa_program_free(program);
    return NULL;
}

void aa_program_free(aa_program *program) {
    for (node *self = program->nodes; self && self < program->nodes + program->node_count; self++)
        free(self->ranges), free(self->followers), free(self->partials);
    aa_crew_destroy(&program->crew);
    free(program->nodes), free(program->roots), free(program->ready), free(program);
}
