/* Splits an index range into chunks, which a worker's thread (the leader) shares with a pool of helpers.
 *
 * Chunk boundaries depend only on the range, the grain and the thread count. Who runs a chunk depends on
 * timing, but a reduction keeps one partial result for each chunk, so its bits do not.
 */
#include <limits.h>
#include <stdlib.h>

#include "requests.h"

#define MAX_PARTITIONS 64
#define CHUNKS_PER_THREAD 8
#define MAX_PARTIALS 4096
/* Clearing and merging a chunk's partial result costs as much as a few hundred simple indices, so reductions get fewer chunks. */
#define SHORT_REDUCTION_CHUNK 2048
/* On work shorter than this, calling a helper costs more time than the helper saves. */
#define WORTH_SHARING_NS 8000
/* While requests are posted, a chunk is run in slices of about this length, with polls between them. */
#define SLICE_NS 50000
/* A reduction's chunk cannot be sliced, as its bits would depend on timing. So even one thread gets up to so many chunks. */
#define LONE_REDUCTION_CHUNKS 64
#define SHORTEST_LONE_CHUNK 8192

/* Consecutive chunks. Each thread starts on its own partition, whose data may still be in its cache from the last launch,
 * and then takes chunks from the others. */
typedef struct {
    _Alignas(AA_CACHE_LINE) _Atomic int64_t next;
    int64_t end;
} partition;

typedef struct {
    aa_helper_request request; /* first, so that a pointer to it is one to the loop */
    const aa_work *work;
    int64_t begin, end, chunk_size, stride;
    char *partials;
    int partition_count;
    _Atomic int64_t error;
    partition partitions[MAX_PARTITIONS];
} parallel_loop;

static pthread_mutex_t lock;
static pthread_cond_t request_opened, helper_left;
static _Atomic(aa_helper_request *) open_requests; /* most urgent first */
static atomic_int most_urgent = INT_MAX;
static int pool_size, sleeping;

void aa_pool_reset(void) {
    pthread_mutex_init(&lock, NULL);
    aa_init_condition(&request_opened);
    aa_init_condition(&helper_left);
    open_requests = NULL;
    most_urgent = INT_MAX;
    pool_size = sleeping = 0;
}

/* The word of a failure record that links it to the next; RECORD_NODE in template.pxi. */
#define RECORD_LINK 2
static _Atomic(int64_t *) late_records;

void aa_drop_error(const aa_routine *routine, int64_t error) {
    if (!routine->gives_records || error == AA_NO_MEMORY) return;
    int64_t *record = (int64_t *)(intptr_t)error, *next = late_records;
    do record[RECORD_LINK] = (intptr_t)next;
    while (!atomic_compare_exchange_weak(&late_records, &next, record));
}

int64_t *aa_take_late_records(void) { return atomic_exchange(&late_records, NULL); }

static int64_t divide_up(int64_t a, int64_t b) { return a / b + (a % b != 0); }

int64_t aa_chunk_size(const aa_work *work, int64_t count, int threads) {
    if (work->grain) {
        int64_t smallest = work->routine->merge ? divide_up(count, MAX_PARTIALS) : 1;
        return work->grain > smallest ? work->grain : smallest;
    }
    if (count < 2 || (threads == 1 && (!work->routine->merge || count <= SHORTEST_LONE_CHUNK))) return count ? count : 1;
    int64_t size = divide_up(count, threads == 1 ? LONE_REDUCTION_CHUNKS : (int64_t)threads * CHUNKS_PER_THREAD);
    if (threads == 1 && size < SHORTEST_LONE_CHUNK) return SHORTEST_LONE_CHUNK;
    if (work->routine->merge && size > 4 * AA_CACHE_LINE && size < SHORT_REDUCTION_CHUNK) {
        int64_t per_thread = count / threads / SHORT_REDUCTION_CHUNK;
        size = divide_up(count, threads * (per_thread > 2 ? per_thread : 2));
    }
    return size > 4 * AA_CACHE_LINE ? divide_up(size, AA_CACHE_LINE) * AA_CACHE_LINE : size; /* whole SIMD vectors */
}

int64_t aa_run_chunk(const aa_work *work, int64_t begin, int64_t end, void *partial) {
    aa_routine *routine = work->routine;
    if (!aa_has_requests() || routine->merge || work->grain || end - begin < 2) {
        int64_t error = routine->chunk(work->words, begin, end, partial);
        aa_poll_if_due();
        return error;
    }
    for (int64_t size = 1; begin < end; begin += size) {
        /* The estimate may be from a launch whose indices were far cheaper. One slice could then be the whole range, with no poll
         * until its end. So the first takes at most half, and is measured. */
        float estimate = routine->ns_per_index, most = (float)divide_up(end - begin, size == 1 ? 2 : 1);
        size = !aa_has_requests() ? end - begin : estimate < 0 ? 1 : estimate * most < SLICE_NS ? (int64_t)most : (int64_t)(SLICE_NS / estimate) + 1;
        if (size > end - begin) size = end - begin;
        int64_t started = aa_now(), error = routine->chunk(work->words, begin, begin + size, partial);
        if (error) return error;
        routine->ns_per_index = (float)(aa_now() - started) / (float)size;
        aa_poll_if_due();
    }
    return 0;
}

/* Runs one chunk of a partition, if any is left, and gives the number of its indices. */
static int64_t run_chunk(parallel_loop *loop, partition *partition) {
    if (loop->error || partition->next >= partition->end) return 0;
    int64_t chunk = partition->next++;
    if (chunk >= partition->end) return 0;
    int64_t begin = loop->begin + chunk * loop->chunk_size;
    int64_t size = loop->end - begin < loop->chunk_size ? loop->end - begin : loop->chunk_size;
    void *partial = loop->partials ? loop->partials + chunk * loop->stride : NULL;
    int64_t error = aa_run_chunk(loop->work, begin, begin + size, partial);
    if (error && !atomic_compare_exchange_strong(&loop->error, &(int64_t){0}, error)) aa_drop_error(loop->work->routine, error);
    return size;
}

static void run_partitions(aa_helper_request *request, int first) {
    parallel_loop *joined = (parallel_loop *)request;
    for (int k = 0; k < joined->partition_count; k++)
        while (run_chunk(joined, &joined->partitions[(first + k) % joined->partition_count])) {}
}

static void close_request(aa_helper_request *closing) {
    if (!closing->is_open) return;
    closing->is_open = false;
    if (open_requests == closing) open_requests = closing->next;
    for (aa_helper_request *before = open_requests; before; before = before->next)
        if (before->next == closing) before->next = closing->next;
    most_urgent = open_requests ? open_requests->priority : INT_MAX;
}

bool aa_helpers_needed_before(int priority) { return most_urgent < priority; }

static void *help(void *unused) {
    (void)unused;
    aa_lock(&lock);
    for (bool needed = true; needed || open_requests;) {
        aa_helper_request *request = open_requests;
        if (request) {
            int arrival = request->joined = request->joined % request->wanted + 1;
            if (++request->helpers == request->wanted) close_request(request);
            int leaders_core = request->leaders_core;
            pthread_mutex_unlock(&lock);
            /* A thread is often woken on its waker's core, and the system takes milliseconds to move it. */
            if (aa_current_core() == leaders_core) aa_leave_core(leaders_core);
            request->join(request, arrival);
            aa_lock(&lock);
            close_request(request);
            request->helpers--; /* the last use: the leader may now return, and the request may be on its stack */
            pthread_cond_broadcast(&helper_left);
            continue;
        }
        pthread_mutex_unlock(&lock);
        for (int64_t began = aa_now(); !open_requests && aa_spin_again(began, AA_SPIN_NS);) {}
        aa_lock(&lock);
        if (open_requests) continue;
        sleeping++;
        needed = aa_wait_until(&request_opened, &lock, aa_now() + AA_RETIRE_NS);
        sleeping--;
    }
    pool_size--;
    pthread_mutex_unlock(&lock);
    return NULL;
}

void aa_call_helpers(aa_helper_request *opening) {
    aa_lock(&lock);
    if (opening->is_open || opening->helpers >= opening->wanted) {
        pthread_mutex_unlock(&lock);
        return;
    }
    opening->is_open = true;
    opening->leaders_core = aa_current_core();
    aa_helper_request *before = NULL;
    for (aa_helper_request *other = open_requests; other && other->priority <= opening->priority; other = other->next)
        before = other;
    opening->next = before ? before->next : open_requests;
    if (before) before->next = opening;
    else open_requests = opening;
    most_urgent = open_requests->priority;
    while (pool_size < opening->wanted && aa_start_thread(help, NULL)) pool_size++;
    bool wake = sleeping > 0;
    pthread_mutex_unlock(&lock);
    if (wake) pthread_cond_broadcast(&request_opened);
}

void aa_dismiss_helpers(aa_helper_request *request) {
    aa_lock(&lock);
    close_request(request);
    request->wanted = 0; /* otherwise a helper that has not left yet could reopen the request */
    pthread_mutex_unlock(&lock);
    for (int64_t began = aa_now(); request->helpers && aa_spin_again(began, 4 * AA_SPIN_NS);) {}
    if (!request->helpers) return;
    aa_lock(&lock);
    while (request->helpers) pthread_cond_wait(&helper_left, &lock);
    pthread_mutex_unlock(&lock);
}

static int64_t run_range(const aa_work *work, int64_t begin, int64_t end, int threads, int priority, char *partials,
                         int64_t stride) {
    parallel_loop loop; /* not cleared: the unused partitions are most of it */
    loop.work = work, loop.begin = begin, loop.end = end, loop.partials = partials, loop.stride = stride;
    loop.chunk_size = aa_chunk_size(work, end - begin, threads);
    int64_t chunks = divide_up(end - begin, loop.chunk_size);
    if (chunks <= 1) return chunks ? aa_run_chunk(work, begin, end, partials) : 0;

    int wanted = (chunks < threads ? (int)chunks : threads) - 1;
    loop.request = (aa_helper_request){.join = run_partitions, .priority = priority, .wanted = wanted};
    loop.partition_count = wanted < MAX_PARTITIONS ? wanted + 1 : MAX_PARTITIONS;
    atomic_init(&loop.error, 0);
    int64_t partition_size = divide_up(chunks, loop.partition_count);
    for (int k = 0; k < loop.partition_count; k++) {
        atomic_init(&loop.partitions[k].next, k * partition_size);
        loop.partitions[k].end = (k + 1) * partition_size < chunks ? (k + 1) * partition_size : chunks;
    }

    float estimate = work->routine->ns_per_index;
    bool can_share = wanted > 0;
    bool shared = can_share && (estimate < 0 || estimate * (float)(end - begin) > WORTH_SHARING_NS);
    if (shared) aa_call_helpers(&loop.request);
    int64_t started = aa_now(), own_indices = 0, own_chunks = 0;
    for (int k = 0; k < loop.partition_count; k++)
        for (int64_t size; (size = run_chunk(&loop, &loop.partitions[k]));) {
            own_indices += size;
            /* The estimate is from the last run, whose arguments may have made each index far cheaper. Then call helpers late.
             * A tiny range would mostly read the clock, so that is done after the first chunk, the second, the fourth and so on. */
            bool is_due = !(own_chunks & (own_chunks + 1));
            own_chunks++;
            if (can_share && !shared && is_due && aa_now() - started > 2 * WORTH_SHARING_NS)
                aa_call_helpers(&loop.request), shared = true;
        }
    if (own_indices) work->routine->ns_per_index = (float)(aa_now() - started) / (float)own_indices;
    if (shared) aa_dismiss_helpers(&loop.request);
    return loop.error;
}

static bool reserve(aa_scratch *scratch, int64_t size) {
    if (size <= scratch->size) return true;
    free(scratch->bytes);
    scratch->bytes = aligned_alloc(AA_CACHE_LINE, (size_t)size);
    scratch->size = scratch->bytes ? size : 0;
    return scratch->bytes != NULL;
}

int64_t aa_run(const aa_work *work, int threads, int priority, aa_scratch *scratch) {
    const int64_t whole[] = {0, work->count};
    const int64_t *bounds = work->phases ? work->phases : whole;
    int64_t phase_count = work->phases ? work->count : 1;
    aa_merge_fn merge = work->routine->merge;
    int64_t stride = divide_up(work->routine->partial_bytes, AA_CACHE_LINE) * AA_CACHE_LINE;

    int64_t chunks = 0;
    for (int64_t phase = 0; merge && phase < phase_count; phase++) {
        int64_t count = bounds[phase + 1] - bounds[phase];
        chunks += count ? divide_up(count, aa_chunk_size(work, count, threads)) : 0;
    }
    if (!reserve(scratch, chunks * stride)) return AA_NO_MEMORY;

    char *partials = merge ? scratch->bytes : NULL;
    for (int64_t phase = 0; phase < phase_count; phase++) {
        int64_t count = bounds[phase + 1] - bounds[phase];
        if (!count) continue;
        int64_t error = run_range(work, bounds[phase], bounds[phase + 1], threads, priority, partials, stride);
        if (error) return error;
        if (partials) partials += divide_up(count, aa_chunk_size(work, count, threads)) * stride;
    }
    return merge ? merge(work->words, chunks, stride, scratch->bytes) : 0;
}
