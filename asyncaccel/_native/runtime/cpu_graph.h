/* A recorded graph of routines, which one job runs any number of times. Free of Python, like runtime.h. */
#pragma once

#include "runtime.h"

/* ---- cpu_graph.c: which node runs when ---- */

typedef struct {
    aa_work work;
    int32_t priority;
    int32_t earlier_count;
    const int32_t *earlier; /* the positions of the nodes that it follows, all before its own */
} aa_graph_node;

typedef struct aa_cpu_graph aa_cpu_graph;

/* The nodes are copied; what their work points to must outlive the graph. NULL without memory. */
aa_cpu_graph *aa_cpu_graph_new(const aa_graph_node *, int32_t count, int threads, int team_size);
void aa_cpu_graph_free(aa_cpu_graph *);

/* A request to run a graph a number of times. Each time is a pass. */
typedef struct {
    aa_cpu_graph *graph;
    _Atomic int64_t left; /* passes not begun; negative once they are withdrawn */
    int32_t priority;
    int32_t failed_node;
    int64_t not_begun; /* as of the latest pass to begin */
} aa_graph_launch;

/* A routine whose words are the address of an aa_graph_launch. The jobs of one graph must not overlap. */
int64_t aa_run_graph(const void *words, int64_t begin, int64_t end, void *partial);
/* True if any pass had not begun. The job then ends with AA_WITHDRAWN. */
bool aa_withdraw_graph_launch(aa_graph_launch *);

/* ---- team.c: the threads of a running graph, and how they divide one range ---- */

/* One phase of a node, in the chunks that aa_run would make, so that a reduction has the same bits. */
typedef struct {
    const aa_work *work;
    int64_t begin, end, chunk_size, chunks;
    char *partials;
    int64_t stride;
    int32_t node;
    float ns; /* on one thread, as last measured; negative before that */
} aa_range;

typedef struct {
    _Alignas(AA_CACHE_LINE) _Atomic uint64_t cursor; /* a work item's number, and the pieces left in this index's partition */
    atomic_bool occupied;                            /* a thread has this index */
} aa_team_member;

/* Fields that different threads write are on different cache lines. */
typedef struct {
    aa_helper_request request; /* first, so that a pointer to it is one to the team */
    int size, threads_per_range;
    aa_team_member *members;
    pthread_mutex_t lock;
    pthread_cond_t woken;

    _Alignas(AA_CACHE_LINE) atomic_bool over;
    atomic_int present, sleepers;
    _Atomic int64_t error;
    int32_t failed_node;

    _Alignas(AA_CACHE_LINE) _Atomic uint64_t work_item;
    _Atomic(const aa_range *) item_range;
    _Atomic int64_t item_first_chunk;

    _Alignas(AA_CACHE_LINE) _Atomic int64_t chunks_by_others; /* over all work items so far */
    _Alignas(AA_CACHE_LINE) atomic_bool publishing; /* held by the one thread whose work item is in progress */
    int64_t chunks_awaited;
    uint64_t items_published;
    _Atomic int64_t alone_ns; /* how much short work to run on one thread, after a wait for a preempted one */

    _Alignas(AA_CACHE_LINE) atomic_int ready_nodes;
    atomic_bool ready_locked;
} aa_team;

bool aa_team_init(aa_team *, int size, int threads_per_range);
void aa_team_destroy(aa_team *);
/* Gives the caller a thread index. Index 0 belongs to the job's own thread. */
int aa_team_join(aa_team *);
void aa_team_leave(aa_team *, int thread_index);
/* Wakes sleeping members for new work, and with `from_pool` asks the pool for the missing ones. */
void aa_team_wake(aa_team *, bool from_pool);
/* Starts nothing more. The first error stands; says whether this is it. */
bool aa_team_stop(aa_team *, int64_t error, int32_t node);
void aa_team_run(aa_team *, int thread_index, aa_range *, bool measure, bool from_pool);
/* Helps with others' ranges until a node is ready. False when the thread is to leave; thread 0 stays to the end. */
bool aa_team_wait(aa_team *, int thread_index, uint64_t *seen_item);

typedef struct {
    int turns;
    int64_t yielding_since; /* the first turns do not even read the clock */
} aa_spin;

/* One turn of a wait for another thread. False once it is time to sleep. */
bool aa_spin_once(aa_spin *);
