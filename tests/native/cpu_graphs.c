/* Runs random recorded graphs without Python; `make sanitize` does so under the sanitizers.
 *
 * Nodes read the plain, non-atomic cells of the nodes before them, so a hole in the ordering is a data race.
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "cpu_graph.h"

#define CHECK(condition) \
    if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()

enum { RUNNERS = 2, GRAPHS = 25, JOBS = 4, MOST_NODES = 12, MOST_BEFORE = 3, MOST_CELLS = 3000, FAILURE = 7 };

typedef struct node {
    struct node *nodes;
    int32_t before[MOST_BEFORE], before_count;
    int64_t count, phases[4], total, fails_in_pass, naps_in_pass;
    int64_t cells[MOST_CELLS]; /* how many passes have visited each index */
} node;

static void nap(long microseconds) { nanosleep(&(struct timespec){0, microseconds * 1000}, NULL); }

static int64_t visit(const void *words, int64_t begin, int64_t end, void *partial) {
    node *self = (node *)words;
    int64_t pass = self->cells[begin] + 1, sum = 0;
    if (pass == self->fails_in_pass && end == self->count) return FAILURE;
    if (pass == self->naps_in_pass && end == self->count) nap(300); /* sends the others to sleep */
    for (int k = 0; k < self->before_count; k++) {
        const node *earlier = &self->nodes[self->before[k]];
        CHECK(!earlier->count || earlier->cells[begin % earlier->count] == pass);
    }
    for (int64_t index = begin; index < end; index++) self->cells[index]++, sum += index;
    if (partial) *(int64_t *)partial = sum;
    return 0;
}

static int64_t add_partials(const void *words, int64_t chunks, int64_t stride, void *partials) {
    node *self = (node *)words;
    self->total = 0;
    for (int64_t chunk = 0; chunk < chunks; chunk++) self->total += *(int64_t *)((char *)partials + chunk * stride);
    CHECK(self->total == self->count * (self->count - 1) / 2);
    return 0;
}

static aa_routine plain = {visit, NULL, 0, -1, false}, summing = {visit, add_partials, sizeof(int64_t), -1, false};

static void *withdraw_soon(void *launch) {
    nap(500);
    CHECK(aa_withdraw_graph_launch(launch));
    return NULL;
}

static void run_job(aa_cpu_graph *graph, node *nodes, int count, unsigned *seed) {
    enum { ENDS, FAILS, IS_WITHDRAWN } fate = rand_r(seed) % 3;
    int64_t times = fate == IS_WITHDRAWN ? INT64_MAX : 1 + rand_r(seed) % 40;
    int culprit = rand_r(seed) % count;
    if (fate == FAILS && !nodes[culprit].count) fate = ENDS;
    for (node *self = nodes; self < nodes + count; self++) {
        for (int64_t index = 0; index < self->count; index++) self->cells[index] = 0;
        self->fails_in_pass = fate == FAILS && self == nodes + culprit ? 1 + rand_r(seed) % times : 0;
        self->naps_in_pass = rand_r(seed) % 60;
    }
    aa_graph_launch launch = {graph, times, rand_r(seed) % 2, -1, times}, *words = &launch;
    pthread_t withdrawer;
    if (fate == IS_WITHDRAWN) CHECK(!pthread_create(&withdrawer, NULL, withdraw_soon, &launch));
    int64_t error = aa_run_graph(&words, 0, 1, NULL);
    if (fate == IS_WITHDRAWN) pthread_join(withdrawer, NULL);

    int64_t begun = times - launch.not_begun;
    CHECK(error == (fate == ENDS ? 0 : fate == FAILS ? FAILURE : AA_WITHDRAWN));
    CHECK(fate != ENDS || (begun == times && !aa_withdraw_graph_launch(&launch)));
    CHECK(fate != FAILS || (launch.failed_node == culprit && begun == nodes[culprit].fails_in_pass));
    for (node *self = nodes; self < nodes + count; self++)
        for (int64_t index = 0; index < self->count; index++)
            CHECK(self->cells[index] == begun || (fate == FAILS && self->cells[index] == begun - 1));
}

static void *run_graphs(void *first_seed) {
    unsigned seed = (unsigned)(uintptr_t)first_seed;
    for (int round = 0; round < GRAPHS; round++) {
        int count = 1 + rand_r(&seed) % MOST_NODES, threads = 1 + rand_r(&seed) % 4;
        bool is_chain = round % 3 == 0;
        node *nodes = calloc((size_t)count, sizeof *nodes);
        aa_graph_node graph_nodes[MOST_NODES];
        for (int k = 0; k < count; k++) {
            node *self = &nodes[k];
            self->nodes = nodes;
            self->count = rand_r(&seed) % (rand_r(&seed) % 4 ? MOST_CELLS : 3);
            self->before_count = !k ? 0 : is_chain ? 1 : rand_r(&seed) % (MOST_BEFORE + 1);
            for (int edge = 0; edge < self->before_count; edge++) self->before[edge] = is_chain ? k - 1 : rand_r(&seed) % k;
            aa_work work = {rand_r(&seed) % 2 ? &plain : &summing, self, NULL, self->count, rand_r(&seed) % 4 ? 0 : 5};
            if (rand_r(&seed) % 4 == 0) {
                self->phases[1] = self->phases[2] = self->count / 3, self->phases[3] = self->count;
                work.phases = self->phases, work.count = 3;
            }
            graph_nodes[k] = (aa_graph_node){work, round % 2 ? rand_r(&seed) % 3 : 0, self->before_count, self->before};
        }
        aa_cpu_graph *graph = aa_cpu_graph_new(graph_nodes, count, threads, threads + rand_r(&seed) % 2);
        CHECK(graph);
        for (int job = 0; job < JOBS; job++) run_job(graph, nodes, count, &seed);
        aa_cpu_graph_free(graph);
        free(nodes);
    }
    return NULL;
}

int main(int argument_count, char **arguments) {
    uintptr_t seed = argument_count > 1 ? (uintptr_t)atoi(arguments[1]) * RUNNERS : 0;
    aa_pool_reset();
    pthread_t runners[RUNNERS];
    for (int k = 0; k < RUNNERS; k++) CHECK(!pthread_create(&runners[k], NULL, run_graphs, (void *)(seed + (uintptr_t)k)));
    for (int k = 0; k < RUNNERS; k++) pthread_join(runners[k], NULL);
    puts("CPU graphs: ok");
}
