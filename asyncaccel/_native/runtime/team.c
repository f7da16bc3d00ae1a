/* Threads that stay together from one kernel of a graph to the next, so that even very short kernels run in parallel.
 *
 * A thread with a range publishes it as a work item, divided into at most one partition for each thread index. A long
 * partition is divided again, into pieces. Both consist of whole chunks, the units for which a reduction keeps a result.
 *
 * Any thread may take any partition, so nobody waits for a thread that has not arrived or was preempted before it took one.
 * A partition's cursor carries the work item's number, and all partitions are used up before the next item is published:
 * a thread that resumes late, with an old item in hand, finds nothing to take.
 */
#include <stdlib.h>

#include "cpu_graph.h"

/* Moving a partition to another thread costs a few cache misses, so it must run for longer than those take. */
#define SHORTEST_PARTITION_NS 500
/* From this length on a partition is divided into pieces, so that threads that finish early can take some over. */
#define LONG_PARTITION_NS 20000
#define MAX_PIECES 256
/* A running thread takes its partition within this many turns of a spin. After that the publisher runs what is left. */
#define TURNS_BEFORE_TAKING_OVER 12
#define TURNS_BEFORE_YIELDING 128
/* If a member is preempted in the middle of a short partition, the publisher waits far longer than the whole range takes.
 * On a busy machine that recurs, so short ranges then run on one thread, for this multiple of the time lost. */
#define ALONE_PER_LOSS 16
#define LONGEST_ALONE_NS 100000000

/* A work item packs its number, its count of partitions and whether they have pieces into one word.
 * A cursor packs the item's number and the count of pieces left. */
#define NUMBER_SHIFT 16
#define LOW_BITS ((UINT64_C(1) << NUMBER_SHIFT) - 1)

static int partitions_of(uint64_t work_item) { return (int)((work_item & LOW_BITS) >> 1); }
static bool has_pieces(uint64_t work_item) { return work_item & 1; }
static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

bool aa_spin_once(aa_spin *spin) {
    if (spin->turns < TURNS_BEFORE_YIELDING) {
        spin->turns++;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
        return true;
    }
    if (!spin->yielding_since) spin->yielding_since = aa_now();
    return aa_spin_again(spin->yielding_since, AA_SPIN_NS);
}

bool aa_team_init(aa_team *team, int size, int threads_per_range) {
    team->size = size, team->threads_per_range = threads_per_range;
    team->members = aligned_alloc(AA_CACHE_LINE, (size_t)size * sizeof(aa_team_member));
    for (int k = 0; team->members && k < size; k++) team->members[k] = (aa_team_member){.occupied = k == 0};
    team->present = 1;
    return team->members != NULL;
}

void aa_team_destroy(aa_team *team) { free(team->members); }

/* Takes the lowest free index: a short range has no more partitions than there are threads present, so a thread with a
 * higher index would get none. */
int aa_team_join(aa_team *team) {
    int thread_index = 1;
    while (atomic_exchange(&team->members[thread_index].occupied, true)) thread_index = thread_index % (team->size - 1) + 1;
    team->present++;
    return thread_index;
}

void aa_team_leave(aa_team *team, int thread_index) {
    team->present--;
    team->members[thread_index].occupied = false;
}

static void wake_sleepers(aa_team *team) {
    if (!team->sleepers) return;
    aa_lock(&team->lock); /* a broadcast between a sleeper's check and its sleep would be lost */
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(&team->woken);
}

static void sleep_until(aa_team *team, bool (*has_news)(aa_team *, uint64_t), uint64_t known) {
    aa_lock(&team->lock);
    team->sleepers++;
    while (!has_news(team, known)) pthread_cond_wait(&team->woken, &team->lock);
    team->sleepers--;
    pthread_mutex_unlock(&team->lock);
}

static void call_pool(aa_team *team) {
    if (team->present < team->size && !team->request.is_open) aa_call_helpers(&team->request);
}

void aa_team_wake(aa_team *team, bool from_pool) {
    wake_sleepers(team);
    if (from_pool) call_pool(team);
}

bool aa_team_stop(aa_team *team, int64_t error, int32_t node) {
    bool is_first = error && atomic_compare_exchange_strong(&team->error, &(int64_t){0}, error);
    if (is_first) team->failed_node = node;
    team->over = true;
    wake_sleepers(team);
    return is_first;
}

static void run_chunks(aa_team *team, const aa_range *range, int64_t first, int64_t last) {
    int64_t step = range->partials ? 1 : last - first; /* only a reduction needs a call for each chunk */
    for (int64_t chunk = first; chunk < last && !team->error; chunk += step) {
        int64_t begin = range->begin + chunk * range->chunk_size;
        int64_t end = chunk + step == range->chunks ? range->end : begin + step * range->chunk_size;
        void *partial = range->partials ? range->partials + chunk * range->stride : NULL;
        int64_t error = aa_run_chunk(range->work, begin, end, partial);
        if (error && !aa_team_stop(team, error, range->node)) aa_drop_error(range->work->routine, error);
    }
}

/* Where part `part` of `parts` nearly equal ones begins. */
static int64_t boundary(int64_t length, int64_t part, int64_t parts) {
    return length / parts * part + smaller(part, length % parts);
}

/* Runs what is left of one partition, and gives the number of those chunks. */
static int64_t run_partition(aa_team *team, uint64_t work_item, int partition) {
    /* If this thread is late, these belong to a later work item. The cursor then shows nothing left, so nothing is run. */
    const aa_range *range = atomic_load_explicit(&team->item_range, memory_order_acquire);
    int64_t from = atomic_load_explicit(&team->item_first_chunk, memory_order_acquire);
    int64_t first = from + boundary(range->chunks - from, partition, partitions_of(work_item));
    int64_t length = from + boundary(range->chunks - from, partition + 1, partitions_of(work_item)) - first;
    int64_t pieces = has_pieces(work_item) ? smaller(length, MAX_PIECES) : 1;

    _Atomic uint64_t *cursor = &team->members[partition].cursor;
    uint64_t number = work_item & ~LOW_BITS;
    int64_t done = 0;
    for (uint64_t seen = *cursor;;) {
        int64_t left = seen < number ? pieces : (seen & ~LOW_BITS) == number ? (int64_t)(seen & LOW_BITS) : 0;
        if (left <= 0) return done;
        uint64_t next = number | (uint64_t)(left - 1);
        if (!atomic_compare_exchange_weak(cursor, &seen, next)) continue;
        int64_t begin = boundary(length, pieces - left, pieces), end = boundary(length, pieces - left + 1, pieces);
        run_chunks(team, range, first + begin, first + end);
        done += end - begin, seen = next;
    }
}

static int64_t run_all_partitions(aa_team *team, uint64_t work_item, int thread_index) {
    int64_t done = 0;
    for (int k = 0; k < partitions_of(work_item); k++)
        done += run_partition(team, work_item, (thread_index + k) % partitions_of(work_item));
    return done;
}

/* Reading another thread's cursor takes the cache line away from that thread, which pays only if partitions are long. */
static int64_t participate(aa_team *team, uint64_t work_item, int thread_index) {
    if (has_pieces(work_item)) return run_all_partitions(team, work_item, thread_index);
    return thread_index < partitions_of(work_item) ? run_partition(team, work_item, thread_index) : 0;
}

static bool others_are_done(aa_team *team, uint64_t awaited) { return team->chunks_by_others == (int64_t)awaited; }

/* Runs the chunks from `from` on with the team. The caller holds `publishing`. */
static void run_together(aa_team *team, int thread_index, aa_range *range, int64_t from, int partitions, bool in_pieces,
                         bool measure) {
    uint64_t work_item = ++team->items_published << NUMBER_SHIFT | (uint64_t)partitions << 1 | in_pieces;
    atomic_store_explicit(&team->item_range, range, memory_order_release);
    atomic_store_explicit(&team->item_first_chunk, from, memory_order_release);
    team->work_item = work_item;
    wake_sleepers(team);

    int64_t started = measure ? aa_now() : 0;
    int64_t own = participate(team, work_item, thread_index);
    if (measure && own) range->ns = (float)(aa_now() - started) * (float)range->chunks / (float)own;

    int64_t awaited = team->chunks_awaited + range->chunks - from - own;
    aa_spin spin = {0};
    while (!others_are_done(team, (uint64_t)awaited)) {
        if (!aa_spin_once(&spin)) sleep_until(team, others_are_done, (uint64_t)awaited);
        if (spin.turns == TURNS_BEFORE_TAKING_OVER) awaited -= run_all_partitions(team, work_item, thread_index);
    }
    team->chunks_awaited = awaited;
    int64_t lost = !in_pieces && spin.yielding_since ? aa_now() - spin.yielding_since : 0;
    if (lost > AA_SPIN_NS) team->alone_ns = smaller(ALONE_PER_LOSS * lost, LONGEST_ALONE_NS);
}

/* Not while nodes are ready: the other threads do better to run those than to help with this range. */
static bool begin_publishing(aa_team *team) { return !team->ready_nodes && !atomic_exchange(&team->publishing, true); }

void aa_team_run(aa_team *team, int thread_index, aa_range *range, bool measure, bool from_pool) {
    int partitions = (int)smaller(team->threads_per_range, range->chunks);
    bool in_pieces = partitions > 1 && (range->ns < 0 || range->ns > (float)partitions * LONG_PARTITION_NS);
    if (!in_pieces) partitions = (int)smaller(partitions, (int64_t)(range->ns / SHORTEST_PARTITION_NS));
    if (!in_pieces && partitions > 1 && team->alone_ns > 0) {
        team->alone_ns -= (int64_t)range->ns;
        partitions = 1;
    }
    if (in_pieces || (partitions > 1 && from_pool)) call_pool(team);
    if (!in_pieces) partitions = (int)smaller(partitions, team->present);

    int64_t started = measure ? aa_now() : 0;
    for (int64_t from = 0, to; from < range->chunks; from = to) {
        if (partitions > 1 && range->chunks - from > 1 && begin_publishing(team)) {
            run_together(team, thread_index, range, from, (int)smaller(partitions, range->chunks - from), in_pieces, measure);
            atomic_store_explicit(&team->publishing, false, memory_order_release);
            return;
        }
        /* The team may be busy only for now, so run one piece of a long range and then try again to publish the rest. */
        to = in_pieces ? smaller(from + 1 + range->chunks / MAX_PIECES, range->chunks) : range->chunks;
        run_chunks(team, range, from, to);
    }
    if (measure) range->ns = (float)(aa_now() - started);
}

static bool has_work(aa_team *team, uint64_t seen_item) {
    return team->work_item != seen_item || team->ready_nodes || team->over;
}

bool aa_team_wait(aa_team *team, int thread_index, uint64_t *seen_item) {
    for (aa_spin spin = {0}; !team->over;) {
        uint64_t work_item = team->work_item;
        if (work_item != *seen_item) {
            *seen_item = work_item;
            int64_t done = participate(team, work_item, thread_index);
            if (done) {
                team->chunks_by_others += done;
                wake_sleepers(team);
                spin = (aa_spin){0};
            }
        }
        if (thread_index && aa_helpers_needed_before(team->request.priority)) return false;
        if (team->ready_nodes) return true;
        if (aa_spin_once(&spin)) continue;
        if (thread_index) return false;
        sleep_until(team, has_work, *seen_item);
        spin = (aa_spin){0};
    }
    return false;
}
