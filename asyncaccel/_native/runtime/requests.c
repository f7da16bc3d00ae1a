/* MPI matches by the order of calls, but inputs become ready in any order. So a request is posted only when it has begun and
 * the earlier ones that it follows have passed on their turn. Any thread that waits polls for all.
 */
#include <sched.h>
#include <string.h>

#include "requests.h"

/* Polling goes on without pause for this long after any news, and then at intervals. */
#define EAGER_NS 20000000
#define LONGEST_PAUSE_NS 1000000
/* While kernels need every core, it pauses for at least this long. */
#define SHORTEST_PAUSE_NS 50000
/* Even a yield that runs nobody delays an answer. So if the last one was such, a poller keeps its core for this long. */
#define BARE_YIELD_NS 4000
#define LONE_BUSY_NS 20000
/* MPI does not say that a long message is moving, but a test that copies some of it takes longer than this. */
#define LONG_MESSAGE_BYTES 65536
#define COPYING_TEST_NS 15000
#define EAGER_PER_COPYING 32
/* Data that is known to be on its way is given this long, which is 50 MB/s. */
#define NS_PER_FLOWING_BYTE 20
#define LONGEST_FLOW_NS INT64_C(2000000000)
/* Threads with other work poll at intervals of so many times a poll's length, within these bounds. */
#define WORK_PER_POLL 20
#define SHORTEST_WORK_NS 20000
#define LONGEST_WORK_NS 200000
/* One call tests at most so many handles, since MPI goes through them all for each one that has ended. */
#define WINDOW 64
#define STATUS_WORDS 16

aa_mpi_table aa_mpi;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int depth;
static aa_request *first_posted, *last_posted, *first_due, *last_due, *last_report;
static _Atomic(aa_request *) first_report;
static aa_program *resumed;
static atomic_int foreground;
static _Atomic int64_t last_news, eager_until, next_poll;
/* The context that the lock's holder has pushed; that of the latest request with device memory; and how many such are posted. */
static void *context, *latest_context;
static int on_device;
static bool has_left, has_news;

bool aa_has_reports(void) { return first_report != NULL; }
bool aa_has_requests(void) { return foreground > 0; }
bool aa_is_eager(void) { return aa_now() < eager_until; }

static int64_t clamp(int64_t value, int64_t least, int64_t most) { return value < least ? least : value > most ? most : value; }

static void stay_eager(int64_t ns) {
    int64_t now = last_news = aa_now();
    if (now + ns > eager_until) eager_until = now + ns;
}

void aa_expect_flow(int64_t bytes) {
    if (bytes >= LONG_MESSAGE_BYTES) stay_eager(clamp(bytes, 0, LONGEST_FLOW_NS / NS_PER_FLOWING_BYTE) * NS_PER_FLOWING_BYTE);
}

int64_t aa_poll_pause(void) {
    if (!aa_is_eager()) return LONGEST_PAUSE_NS;
    return aa_are_cores_busy() ? clamp((aa_now() - last_news) / 8, SHORTEST_PAUSE_NS, LONGEST_PAUSE_NS) : 0;
}

int64_t aa_share_core(int64_t waiting_since) {
    static atomic_bool is_shared;
    int64_t before = aa_now();
    if (before - waiting_since < (is_shared ? AA_BUSY_NS : LONE_BUSY_NS)) return 0;
    sched_yield();
    int64_t yielded = aa_now() - before;
    is_shared = yielded > BARE_YIELD_NS;
    return is_shared ? yielded : 0;
}

static void switch_context(void *wanted) {
    void *popped;
    if (wanted == context) return;
    if (context) aa_mpi.pop_context(&popped);
    context = wanted && aa_mpi.push_context(wanted) == 0 ? wanted : NULL;
}

/* An MPI that is given device memory works in the calling thread's context. Any call may move any pending message, so while one is
 * on a GPU, even a probe or a send from the host needs a context: UCX fails the copy otherwise. */
void aa_use_context(void *wanted) {
    if (wanted) switch_context(wanted);
    else if (on_device && !context) switch_context(latest_context);
}

/* ---- the order ---- */

static void report(aa_request *request) {
    if (!request->reports || request->is_reported) return;
    request->is_reported = true, request->next_report = NULL;
    if (first_report) last_report->next_report = request;
    else first_report = request;
    last_report = request;
}

aa_request *aa_take_reports(void) { return atomic_exchange(&first_report, NULL); }

static void make_due(aa_request *request) {
    request->next_due = NULL;
    if (first_due) last_due->next_due = request;
    else first_due = request;
    last_due = request;
}

void aa_follow(aa_request *request, aa_link *link, aa_request *earlier) {
    if (earlier->has_passed) return;
    *link = (aa_link){request, earlier->followers};
    earlier->followers = link;
    request->blockers++;
}

void aa_yield_turn(aa_request *request) {
    if (request->has_yielded) return;
    request->has_yielded = true;
    if (!request->blockers) make_due(request);
}

static void pass_turn(aa_request *request) {
    for (aa_link *link = request->followers; link; link = link->next) {
        aa_request *follower = link->request;
        if (!--follower->blockers && (follower->state == AA_READY || follower->has_yielded)) make_due(follower);
    }
    request->followers = NULL, request->has_passed = true;
    if (request->state == AA_ENDED) report(request), request->is_over = true;
}

void aa_resume_later(aa_program *program) {
    program->awaited->waiter = NULL, program->awaited = NULL;
    program->next_resumed = resumed, resumed = program;
}

static void conclude(aa_request *request, int error) {
    if (request->state == AA_POSTED && request->spec->kind != AA_TURN) {
        *(request->previous ? &request->previous->next : &first_posted) = request->next;
        *(request->next ? &request->next->previous : &last_posted) = request->previous;
        foreground -= !request->spec->in_background;
        on_device -= request->spec->context != NULL;
        has_news |= !request->spec->in_background;
    }
    request->error = error, request->state = AA_ENDED;
    if (request->waiter) aa_resume_later(request->waiter);
    report(request);
    if (request->has_passed) request->is_over = true;
}

void aa_end_request(aa_request *request, int error) {
    aa_yield_turn(request);
    conclude(request, error);
}

/* ---- testing ---- */

/* Gives which of the handles has ended, if any; `code` is then MPI's verdict on it. */
static int test_any(int count, void *handles, void *status, int *code) {
    int index = -1, flag = 0;
    *code = aa_mpi.testany(count, handles, &index, &flag, status);
    if (index >= 0 && index < count) return index;
    /* An error that names no handle is the first one's. So is the answer that none is active, which a null request gives. */
    return *code || flag ? 0 : -1;
}

static void handle_ended(aa_request *request, const void *status, int code) {
    int was_cancelled = 0;
    request->handle_count--;
    if (request->is_cancelling && !code) aa_mpi.test_cancelled(status, &was_cancelled);
    request->is_cancelling = false;
    if (code) {
        request->mpi_error = code;
        /* A message that was too long for a plain receive is consumed all the same. */
        if (aa_is_unmatched(request)) request->spec->comm->balance--;
        aa_end_request(request, AA_MPI_ERROR);
    } else if (was_cancelled) {
        aa_end_request(request, AA_CANCELLED);
    } else if (!request->handle_count) {
        aa_take_step(request, status);
    }
}

/* Sends mostly end at once, and a message may have come before its receive. */
static void test_while_it_moves(aa_request *request) {
    int64_t status[STATUS_WORDS];
    for (int code; request->state == AA_POSTED;) {
        aa_handle handle = request->handles[request->handle_count - 1];
        if (test_any(1, &handle, status, &code) < 0) return;
        handle_ended(request, status, code);
    }
}

static void post(aa_request *request) {
    if (request->spec->kind == AA_TURN) {
        request->state = AA_POSTED;
        report(request);
    } else if (has_left || (request->is_broken && *request->is_broken)) {
        aa_end_request(request, has_left ? AA_FINALISED : AA_BROKEN);
    } else {
        request->state = AA_POSTED;
        request->previous = last_posted, request->next = NULL;
        *(last_posted ? &last_posted->next : &first_posted) = request;
        last_posted = request;
        foreground += !request->spec->in_background;
        has_news |= !request->spec->in_background;
        if (request->spec->context) on_device++, latest_context = request->spec->context;
        aa_use_context(request->spec->context);
        aa_take_step(request, NULL);
        /* A test may copy all of a long message. The sends that start with it go first, so that the peer copies meanwhile. */
        if (request->spec->kind != AA_RECEIVE || request->spec->header.bytes < LONG_MESSAGE_BYTES) test_while_it_moves(request);
    }
}

void aa_begin(aa_request *request) {
    if (request->error) return; /* it was withdrawn */
    request->is_over = false;
    request->phase = 0, request->begun_at = aa_now();
    request->state = AA_READY;
    if (!request->blockers) post(request);
}

bool aa_cancel(aa_request *request) {
    if (request->state == AA_ENDED) return false;
    if (request->state != AA_POSTED || request->spec->kind == AA_TURN) {
        conclude(request, AA_CANCELLED);
        return true;
    }
    if (!aa_is_unmatched(request)) return false;
    aa_use_context(request->spec->context);
    if (!request->is_cancelling) aa_mpi.cancel(&request->handles[0]);
    request->is_cancelling = true;
    test_while_it_moves(request);
    return request->error == AA_CANCELLED;
}

/* Tests up to a window of requests from `first` on, of one GPU at most, and gives the one after them. */
static aa_request *test_window(aa_request *first, bool *has_long_message) {
    aa_request *window[WINDOW], *next = first;
    aa_handle handles[WINDOW];
    int64_t status[STATUS_WORDS];
    size_t size = (size_t)aa_mpi.handle_bytes;
    void *wanted = NULL;
    int count = 0;
    for (; next && count < WINDOW; next = next->next, count++) {
        if (!wanted) wanted = next->spec->context;
        else if (next->spec->context && next->spec->context != wanted) break;
        window[count] = next;
        memcpy((char *)handles + count * size, &next->handles[next->handle_count - 1], size);
        *has_long_message |= next->spec->header.bytes >= LONG_MESSAGE_BYTES;
    }
    for (int from = 0, index, code; from < count; from += index + 1) {
        aa_use_context(wanted);
        if ((index = test_any(count - from, (char *)handles + from * size, status, &code)) < 0) break;
        aa_request *request = window[from + index];
        has_news |= !request->spec->in_background;
        handle_ended(request, status, code);
        test_while_it_moves(request);
    }
    return next;
}

void aa_poll_requests(bool notifies) {
    if (depth || !aa_try_lock_mpi()) return; /* whoever has it is calling MPI, and that moves everything */
    bool has_long_message = false;
    int64_t began = aa_now();
    for (aa_request *next = first_posted; next;) next = test_window(next, &has_long_message);
    int64_t ended = aa_now();
    if (has_long_message && ended - began > COPYING_TEST_NS) stay_eager(clamp(EAGER_PER_COPYING * (ended - began), 0, EAGER_NS));
    next_poll = ended + clamp(WORK_PER_POLL * (ended - began), SHORTEST_WORK_NS, LONGEST_WORK_NS);
    aa_unlock_mpi(notifies);
}

void aa_poll_if_due(void) {
    if (foreground && aa_now() > next_poll) aa_poll_requests(true);
}

/* ---- the lock ---- */

void aa_lock_mpi(void) {
    if (!depth++) aa_lock(&lock);
}

bool aa_try_lock_mpi(void) {
    if (!depth && pthread_mutex_trylock(&lock)) return false;
    depth++;
    return true;
}

void aa_unlock_mpi_unchanged(void) {
    if (!--depth) pthread_mutex_unlock(&lock);
}

void aa_unlock_mpi(bool notifies) {
    if (depth > 1) {
        depth--;
        return;
    }
    for (aa_request *request; (request = first_due);) {
        first_due = request->next_due;
        request->has_yielded ? pass_turn(request) : post(request);
    }
    switch_context(NULL);
    if (has_news) stay_eager(EAGER_NS), has_news = false;
    aa_program *programs = resumed;
    resumed = NULL, depth = 0;
    notifies &= first_report != NULL;
    pthread_mutex_unlock(&lock);
    if (notifies) aa_notify();
    for (aa_program *program; (program = programs);) {
        programs = program->next_resumed;
        aa_resume(program->job);
    }
    aa_run_light_jobs();
}

/* ---- the end ---- */

bool aa_owes_peers(void) {
    for (aa_request *request = first_posted; request; request = request->next)
        if (!aa_is_unmatched(request) && !request->spec->in_background) return true;
    return false;
}

void aa_leave_mpi(bool for_good) {
    for (aa_request *request = first_posted, *next; request; request = next) {
        next = request->next;
        if (aa_is_unmatched(request) && aa_cancel(request)) request->error = AA_UNMATCHED;
        if (!for_good || request->state != AA_POSTED) continue;
        /* An agreement that waits for its peer's half: MPI wants no receive left posted. */
        if (request->spec->in_background && request->spec->kind == AA_COLLECTIVE && request->handle_count == 1) {
            aa_mpi.cancel(&request->handles[0]);
            request->is_cancelling = true;
            test_while_it_moves(request);
        }
        if (request->state == AA_POSTED) aa_end_request(request, AA_FINALISED);
    }
    has_left |= for_good;
}

void aa_requests_reset(void) {
    pthread_mutex_init(&lock, NULL);
    depth = foreground = on_device = 0;
    first_posted = last_posted = first_due = NULL;
    resumed = NULL, context = NULL;
    first_report = NULL;
}
