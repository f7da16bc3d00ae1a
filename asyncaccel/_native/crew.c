/* Threads that stay together from one kernel of a program to the next, and so share even very short ones.
 *
 * A thread with a range offers it in one share for each seat. Shares are claimed, never handed out, so
 * nobody waits for a thread that has not come or is not running. Claims carry the offer's number, and every
 * share is used up before the next offer: a thread that acts on an old offer finds nothing to claim.
 */
#include <stdlib.h>

#include "program.h"

/* Handing over a share costs a few cache misses, so it must last longer than those. */
#define SHORTEST_SHARE_NS 500
/* From this length on a share is cut into portions, which idle threads take over. */
#define LONG_SHARE_NS 20000
#define MAX_PORTIONS 256
/* A thread that is running claims its share within this many turns. */
#define TURNS_BEFORE_TAKING_OVER 12
#define TURNS_BEFORE_YIELDING 128
/* After losing time to a thread that other programs have pushed off its core, work alone for longer than that. */
#define ALONE_PER_LOSS 16
#define LONGEST_ALONE_NS 100000000

/* An offer is its number, its count of shares and whether they are cut. A claim is the number and a count. */
#define NUMBER_SHIFT 16
#define LOW_BITS ((UINT64_C(1) << NUMBER_SHIFT) - 1)

static int shares_of(uint64_t offer) { return (int)((offer & LOW_BITS) >> 1); }
static bool is_cut(uint64_t offer) { return offer & 1; }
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

bool aa_crew_init(aa_crew *crew, int size, int threads_per_range) {
    crew->size = size, crew->threads_per_range = threads_per_range;
    crew->seats = aligned_alloc(AA_CACHE_LINE, (size_t)size * sizeof(aa_seat));
    for (int seat = 0; crew->seats && seat < size; seat++) crew->seats[seat] = (aa_seat){.taken = seat == 0};
    crew->seated = 1;
    return crew->seats != NULL;
}

void aa_crew_destroy(aa_crew *crew) { free(crew->seats); }

/* Low seats first, since short ranges have only as many shares as there are threads. */
int aa_crew_sit(aa_crew *crew) {
    int seat = 1;
    while (atomic_exchange(&crew->seats[seat].taken, true)) seat = seat % (crew->size - 1) + 1;
    crew->seated++;
    return seat;
}

void aa_crew_leave(aa_crew *crew, int seat) {
    crew->seated--;
    crew->seats[seat].taken = false;
}

static void wake_sleepers(aa_crew *crew) {
    if (!crew->sleepers) return;
    aa_lock(&crew->lock); /* so that this cannot fall between a sleeper's check and its sleep */
    pthread_mutex_unlock(&crew->lock);
    pthread_cond_broadcast(&crew->woken);
}

static void sleep_until(aa_crew *crew, bool (*has_news)(aa_crew *, uint64_t), uint64_t known) {
    aa_lock(&crew->lock);
    crew->sleepers++;
    while (!has_news(crew, known)) pthread_cond_wait(&crew->woken, &crew->lock);
    crew->sleepers--;
    pthread_mutex_unlock(&crew->lock);
}

static void call_pool(aa_crew *crew) {
    if (crew->seated < crew->size && !crew->request.is_open) aa_call_helpers(&crew->request);
}

void aa_crew_call(aa_crew *crew, bool from_pool) {
    wake_sleepers(crew);
    if (from_pool) call_pool(crew);
}

void aa_crew_stop(aa_crew *crew, int64_t error, int32_t node) {
    if (error && atomic_compare_exchange_strong(&crew->error, &(int64_t){0}, error)) crew->failed_node = node;
    crew->over = true;
    wake_sleepers(crew);
}

static void run_chunks(aa_crew *crew, const aa_range *range, int64_t first, int64_t last) {
    int64_t step = range->partials ? 1 : last - first; /* only a reduction can tell where chunks end */
    for (int64_t chunk = first; chunk < last && !crew->error; chunk += step) {
        int64_t begin = range->begin + chunk * range->chunk_size;
        int64_t end = chunk + step == range->chunks ? range->end : begin + step * range->chunk_size;
        void *partial = range->partials ? range->partials + chunk * range->stride : NULL;
        int64_t error = range->work->routine->chunk(range->work->words, begin, end, partial);
        if (error) aa_crew_stop(crew, error, range->node);
    }
}

/* Where part `part` of `parts` nearly equal ones begins. */
static int64_t boundary(int64_t length, int64_t part, int64_t parts) {
    return length / parts * part + smaller(part, length % parts);
}

/* Runs what is left of one share, and gives the number of those chunks. */
static int64_t run_share(aa_crew *crew, uint64_t offer, int share) {
    /* These may belong to a later offer, but then no claim succeeds. */
    const aa_range *range = atomic_load_explicit(&crew->offered, memory_order_acquire);
    int64_t from = atomic_load_explicit(&crew->offered_from, memory_order_acquire);
    int64_t first = from + boundary(range->chunks - from, share, shares_of(offer));
    int64_t length = from + boundary(range->chunks - from, share + 1, shares_of(offer)) - first;
    int64_t portions = is_cut(offer) ? smaller(length, MAX_PORTIONS) : 1;

    _Atomic uint64_t *claim = &crew->seats[share].claim;
    uint64_t number = offer & ~LOW_BITS;
    int64_t done = 0;
    for (uint64_t seen = *claim;;) {
        int64_t left = seen < number ? portions : (seen & ~LOW_BITS) == number ? (int64_t)(seen & LOW_BITS) : 0;
        if (left <= 0) return done;
        uint64_t next = number | (uint64_t)(left - 1);
        if (!atomic_compare_exchange_weak(claim, &seen, next)) continue;
        int64_t begin = boundary(length, portions - left, portions), end = boundary(length, portions - left + 1, portions);
        run_chunks(crew, range, first + begin, first + end);
        done += end - begin, seen = next;
    }
}

static int64_t run_all_shares(aa_crew *crew, uint64_t offer, int seat) {
    int64_t done = 0;
    for (int k = 0; k < shares_of(offer); k++) done += run_share(crew, offer, (seat + k) % shares_of(offer));
    return done;
}

/* Looking at others' shares slows their claims down, which only long shares can afford. */
static int64_t take_part(aa_crew *crew, uint64_t offer, int seat) {
    if (is_cut(offer)) return run_all_shares(crew, offer, seat);
    return seat < shares_of(offer) ? run_share(crew, offer, seat) : 0;
}

static bool others_are_done(aa_crew *crew, uint64_t awaited) { return crew->chunks_by_others == (int64_t)awaited; }

/* Runs the chunks from `from` on with the crew. The caller holds `offering`. */
static void run_together(aa_crew *crew, int seat, aa_range *range, int64_t from, int shares, bool cut, bool measure) {
    uint64_t offer = ++crew->offers << NUMBER_SHIFT | (uint64_t)shares << 1 | cut;
    atomic_store_explicit(&crew->offered, range, memory_order_release);
    atomic_store_explicit(&crew->offered_from, from, memory_order_release);
    crew->offer = offer;
    wake_sleepers(crew);

    int64_t started = measure ? aa_now() : 0;
    int64_t own = take_part(crew, offer, seat);
    if (measure && own) range->ns = (float)(aa_now() - started) * (float)range->chunks / (float)own;

    int64_t awaited = crew->chunks_awaited + range->chunks - from - own;
    aa_spin spin = {0};
    while (!others_are_done(crew, (uint64_t)awaited)) {
        if (!aa_spin_once(&spin)) sleep_until(crew, others_are_done, (uint64_t)awaited);
        if (spin.turns == TURNS_BEFORE_TAKING_OVER) awaited -= run_all_shares(crew, offer, seat);
    }
    crew->chunks_awaited = awaited;
    int64_t lost = !cut && spin.yielding_since ? aa_now() - spin.yielding_since : 0;
    if (lost > AA_SPIN_NS) crew->alone_ns = smaller(ALONE_PER_LOSS * lost, LONGEST_ALONE_NS);
}

/* While nodes are waiting, the others have better things to do. */
static bool begin_offering(aa_crew *crew) { return !crew->ready_nodes && !atomic_exchange(&crew->offering, true); }

void aa_crew_run(aa_crew *crew, int seat, aa_range *range, bool measure, bool from_pool) {
    int shares = (int)smaller(crew->threads_per_range, range->chunks);
    bool cut = shares > 1 && (range->ns < 0 || range->ns > (float)shares * LONG_SHARE_NS);
    if (!cut) shares = (int)smaller(shares, (int64_t)(range->ns / SHORTEST_SHARE_NS));
    if (!cut && shares > 1 && crew->alone_ns > 0) {
        crew->alone_ns -= (int64_t)range->ns;
        shares = 1;
    }
    if (cut || (shares > 1 && from_pool)) call_pool(crew);
    if (!cut) shares = (int)smaller(shares, crew->seated);

    int64_t started = measure ? aa_now() : 0;
    for (int64_t from = 0, to; from < range->chunks; from = to) {
        if (shares > 1 && range->chunks - from > 1 && begin_offering(crew)) {
            run_together(crew, seat, range, from, (int)smaller(shares, range->chunks - from), cut, measure);
            atomic_store_explicit(&crew->offering, false, memory_order_release);
            return;
        }
        /* A long range is offered again after each portion. */
        to = cut ? smaller(from + 1 + range->chunks / MAX_PORTIONS, range->chunks) : range->chunks;
        run_chunks(crew, range, from, to);
    }
    if (measure) range->ns = (float)(aa_now() - started);
}

static bool has_work(aa_crew *crew, uint64_t seen_offer) { return crew->offer != seen_offer || crew->ready_nodes || crew->over; }

bool aa_crew_wait(aa_crew *crew, int seat, uint64_t *seen_offer) {
    for (aa_spin spin = {0}; !crew->over;) {
        uint64_t offer = crew->offer;
        if (offer != *seen_offer) {
            *seen_offer = offer;
            int64_t done = take_part(crew, offer, seat);
            if (done) {
                crew->chunks_by_others += done;
                wake_sleepers(crew);
                spin = (aa_spin){0};
            }
        }
        if (seat && aa_helpers_needed_before(crew->request.priority)) return false;
        if (crew->ready_nodes) return true;
        if (aa_spin_once(&spin)) continue;
        if (seat) return false;
        sleep_until(crew, has_work, *seen_offer);
        spin = (aa_spin){0};
    }
    return false;
}
