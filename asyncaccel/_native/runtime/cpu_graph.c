/* Runs a graph of routines pass after pass. Whoever ends a node goes on with one that this makes ready,
 * and leaves the others to the team; whoever ends a pass begins the next.
 */
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "cpu_graph.h"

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

struct aa_cpu_graph {
    aa_team team; /* first, so that a pointer to it is one to the graph */
    node *nodes;
    int32_t *ready; /* a binary heap of `team.ready_nodes` positions */
    int32_t *roots;
    int32_t node_count, root_count, sink_count;
    int64_t range_count;
    bool has_priorities, worth_waking, measuring, was_stopped;
    aa_graph_launch *launch;

    _Alignas(AA_CACHE_LINE) atomic_int sinks_left;
    int64_t passes_begun, pass_began, pass_ns;
};

static bool runs_first(const aa_cpu_graph *graph, int32_t a, int32_t b) {
    if (!graph->has_priorities) return a < b;
    int32_t one = graph->nodes[a].priority, other = graph->nodes[b].priority;
    return one != other ? one < other : a < b;
}

static void lock_ready(aa_cpu_graph *graph) {
    for (aa_spin spin = {0}; atomic_exchange_explicit(&graph->team.ready_locked, true, memory_order_acquire);)
        if (!aa_spin_once(&spin)) sched_yield();
}

static void unlock_ready(aa_cpu_graph *graph) { atomic_store_explicit(&graph->team.ready_locked, false, memory_order_release); }

static void push_ready(aa_cpu_graph *graph, int32_t position) {
    int32_t *heap = graph->ready;
    lock_ready(graph);
    int32_t at = graph->team.ready_nodes++;
    for (; at && runs_first(graph, position, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
    heap[at] = position;
    unlock_ready(graph);
}

static int32_t pop_ready(aa_cpu_graph *graph) {
    if (!graph->team.ready_nodes) return NO_NODE;
    int32_t *heap = graph->ready, first = NO_NODE;
    lock_ready(graph);
    int32_t count = graph->team.ready_nodes - 1;
    if (count >= 0) {
        atomic_store_explicit(&graph->team.ready_nodes, count, memory_order_relaxed);
        int32_t last = heap[count], at = 0;
        first = heap[0];
        for (int32_t child; (child = 2 * at + 1) < count; at = child) {
            child += child + 1 < count && runs_first(graph, heap[child + 1], heap[child]);
            if (!runs_first(graph, heap[child], last)) break;
            heap[at] = heap[child];
        }
        heap[at] = last;
    }
    unlock_ready(graph);
    return first;
}

/* Marks one dependency of each of `positions` as met. Of those now ready, gives one for the caller to run and queues the rest. */
static int32_t release(aa_cpu_graph *graph, const int32_t *positions, int32_t count) {
    int32_t kept = NO_NODE;
    bool pushed = false;
    for (int32_t k = 0; k < count; k++) {
        int32_t position = positions[k];
        node *follower = &graph->nodes[position];
        if (follower->earlier_count > 1) {
            if (--follower->unmet) continue;
            atomic_store_explicit(&follower->unmet, follower->earlier_count, memory_order_relaxed);
        }
        if (kept == NO_NODE) kept = position;
        else push_ready(graph, position), pushed = true;
    }
    if (kept != NO_NODE && graph->has_priorities && graph->team.ready_nodes) {
        push_ready(graph, kept), pushed = true;
        kept = pop_ready(graph);
    }
    if (pushed) aa_team_wake(&graph->team, true);
    return kept;
}

static int32_t begin_pass(aa_cpu_graph *graph) {
    int64_t now = aa_now();
    if (graph->pass_began) graph->pass_ns = now - graph->pass_began;
    graph->pass_began = now;

    _Atomic int64_t *passes_left = &graph->launch->left;
    int64_t left = *passes_left;
    while (left > 0 && !atomic_compare_exchange_weak(passes_left, &left, left - 1)) {}
    if (left <= 0 || aa_is_halted()) {
        aa_team_stop(&graph->team, left ? AA_WITHDRAWN : 0, NO_NODE);
        return NO_NODE;
    }
    /* The first pass runs on cold caches, so the second is measured too. */
    bool measuring = graph->passes_begun < 2 || graph->passes_begun % MEASURE_EVERY == 0 ||
                     graph->pass_ns > LONG_RANGE_NS * graph->range_count;
    if (measuring != graph->measuring) graph->measuring = measuring; /* a write would evict it from the other threads' caches */
    graph->passes_begun++;
    graph->launch->not_begun = left - 1;
    atomic_store_explicit(&graph->sinks_left, graph->sink_count, memory_order_relaxed);
    return release(graph, graph->roots, graph->root_count);
}

static int32_t run_node(aa_cpu_graph *graph, int thread_index, int32_t position) {
    aa_team *team = &graph->team;
    node *self = &graph->nodes[position];
    for (int64_t k = 0; k < self->range_count; k++)
        aa_team_run(team, thread_index, &self->ranges[k], graph->measuring, graph->worth_waking);
    aa_merge_fn merge = self->work.routine ? self->work.routine->merge : NULL;
    if (merge && !team->over) {
        int64_t error = merge(self->work.words, self->chunks, self->stride, self->partials);
        if (error && !aa_team_stop(team, error, position)) aa_drop_error(self->work.routine, error);
    }
    if (team->over) return NO_NODE;
    if (self->follower_count) return release(graph, self->followers, self->follower_count);
    return graph->sink_count == 1 || --graph->sinks_left == 0 ? begin_pass(graph) : NO_NODE;
}

static void serve(aa_cpu_graph *graph, int thread_index, int32_t position) {
    uint64_t seen_item = 0;
    do {
        while (position != NO_NODE || (position = pop_ready(graph)) != NO_NODE)
            position = run_node(graph, thread_index, position);
    } while (aa_team_wait(&graph->team, thread_index, &seen_item));
}

static void join_team(aa_helper_request *request, int arrival) {
    (void)arrival;
    aa_cpu_graph *graph = (aa_cpu_graph *)request;
    int thread_index = aa_team_join(&graph->team);
    serve(graph, thread_index, NO_NODE);
    aa_team_leave(&graph->team, thread_index);
}

int64_t aa_run_graph(const void *words, int64_t begin, int64_t end, void *partial) {
    (void)begin, (void)end, (void)partial;
    aa_graph_launch *launch = *(aa_graph_launch *const *)words;
    aa_cpu_graph *graph = launch->graph;
    aa_team *team = &graph->team;
    for (int32_t k = 0; graph->was_stopped && k < graph->node_count; k++)
        graph->nodes[k].unmet = graph->nodes[k].earlier_count;
    team->request = (aa_helper_request){.join = join_team, .priority = launch->priority, .wanted = team->size - 1};
    team->over = false;
    team->error = 0;
    team->ready_nodes = 0;
    pthread_mutex_init(&team->lock, NULL);
    aa_init_condition(&team->woken);
    graph->launch = launch, graph->pass_began = 0;
    graph->worth_waking = !graph->pass_ns || launch->left > WORTH_WAKING_NS / graph->pass_ns;

    serve(graph, 0, begin_pass(graph));

    aa_dismiss_helpers(&team->request);
    pthread_cond_destroy(&team->woken);
    pthread_mutex_destroy(&team->lock);
    graph->was_stopped = team->error != 0;
    launch->failed_node = team->failed_node;
    return team->error;
}

bool aa_withdraw_graph_launch(aa_graph_launch *launch) {
    int64_t left = launch->left;
    while (left > 0 && !atomic_compare_exchange_weak(&launch->left, &left, -1)) {}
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

static bool add_nodes(aa_cpu_graph *graph, const aa_graph_node *given, int32_t count, int threads) {
    graph->node_count = count;
    for (int32_t k = 0; k < count; k++)
        for (int32_t edge = 0; edge < given[k].earlier_count; edge++) graph->nodes[given[k].earlier[edge]].follower_count++;
    for (int32_t k = 0; k < count; k++) {
        node *self = &graph->nodes[k];
        self->work = given[k].work, self->priority = given[k].priority;
        self->unmet = self->earlier_count = given[k].earlier_count;
        self->followers = calloc((size_t)self->follower_count + 1, sizeof(int32_t));
        if (!self->followers || !cut_into_ranges(self, k, threads)) return false;
        graph->range_count += self->range_count;
        graph->sink_count += !self->follower_count;
        graph->has_priorities |= self->priority != given[0].priority;
        if (!self->earlier_count) graph->roots[graph->root_count++] = k;
        self->follower_count = 0; /* counted again as they are entered */
        for (int32_t edge = 0; edge < self->earlier_count; edge++) {
            node *earlier = &graph->nodes[given[k].earlier[edge]];
            earlier->followers[earlier->follower_count++] = k;
        }
    }
    return true;
}

aa_cpu_graph *aa_cpu_graph_new(const aa_graph_node *given, int32_t count, int threads, int team_size) {
    aa_cpu_graph *graph = aligned_zeros(sizeof *graph);
    if (!graph) return NULL;
    graph->nodes = aligned_zeros((size_t)count * sizeof(node));
    graph->roots = aligned_zeros((size_t)count * sizeof(int32_t));
    graph->ready = aligned_zeros((size_t)count * sizeof(int32_t));
    if (graph->nodes && graph->roots && graph->ready && aa_team_init(&graph->team, team_size, threads) &&
        add_nodes(graph, given, count, threads))
        return graph;
    aa_cpu_graph_free(graph);
    return NULL;
}

void aa_cpu_graph_free(aa_cpu_graph *graph) {
    for (node *self = graph->nodes; self && self < graph->nodes + graph->node_count; self++)
        free(self->ranges), free(self->followers), free(self->partials);
    aa_team_destroy(&graph->team);
    free(graph->nodes), free(graph->roots), free(graph->ready), free(graph);
}
