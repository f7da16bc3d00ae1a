/* Messages and collectives that are posted and tested without Python, and the programs that they are steps of.
 *
 * There is no mpi.h: the entry points and handles come from the library that mpi4py has loaded.
 */
#pragma once

#include "runtime.h"

/* An int in MPICH's family, and a pointer elsewhere. Either travels in one register, and a zeroed word can receive either. */
typedef uintptr_t aa_handle;

typedef struct {
    int (*isend)(const void *, int count, aa_handle type, int dest, int tag, aa_handle comm, aa_handle *request);
    int (*irecv)(void *, int count, aa_handle type, int source, int tag, aa_handle comm, aa_handle *request);
    int (*iallreduce)(const void *, void *, int count, aa_handle type, aa_handle op, aa_handle comm, aa_handle *request);
    int (*ibarrier)(aa_handle comm, aa_handle *request);
    int (*testany)(int count, void *requests, int *index, int *flag, void *status);
    int (*cancel)(aa_handle *request);
    int (*test_cancelled)(const void *status, int *flag);
    int (*get_count)(const void *status, aa_handle type, int *count);
    aa_handle byte;
    int any_source, any_tag;
    int handle_bytes, source_offset, tag_offset; /* the offsets are those within a status */
    int max_count;
    int (*push_context)(void *), (*pop_context)(void **); /* CUDA's, once a request has device memory */
} aa_mpi_table;

extern aa_mpi_table aa_mpi;

/* ---- numbers.c: combining numbers as NumPy does ---- */

enum aa_op { AA_SUM, AA_PROD, AA_MIN, AA_MAX };
/* AA_NUMBER is only a destination: a word that says which of bool, int64 and float64 it is, and a cell. */
enum aa_type { AA_B1, AA_I1, AA_I2, AA_I4, AA_I8, AA_U1, AA_U2, AA_U4, AA_U8, AA_F4, AA_F8, AA_NUMBER };

/* A value of any of those types, widened. */
typedef union {
    int64_t signed_;
    uint64_t unsigned_;
    double real;
} aa_cell;

int aa_size_of(int type);
aa_cell aa_load(int type, const char *);
void aa_store(int type, char *, aa_cell);
aa_cell aa_combine(int op, int type, aa_cell, aa_cell);

/* ---- protocol.c: what a request puts on the wire ---- */

#define AA_ANY (-1)
#define AA_PACKET_BYTES 1024
#define AA_LABEL_BYTES 24
#define AA_TEXT_BYTES (AA_PACKET_BYTES / 2)
#define AA_MAX_CELLS 120
/* On the side communicator. */
#define AA_AGREEMENT_TAG 0

/* Comes first in a checked message. A short body follows it in the same packet, and a long one on the side communicator. */
typedef struct {
    int64_t bytes;
    int32_t source, dest, tag; /* the ranks and the tag as the program knows them */
    int32_t body_tag;          /* 0 if the body is in the packet */
    char label[AA_LABEL_BYTES]; /* the dtype */
} aa_header;

typedef struct {
    int32_t op, from, to, count;
    int64_t offset, result_offset;
} aa_field;

/* What a collective's ranks must agree on, and the reduction that comes with it.
 *
 * A key is a hash above a rank's number. The first two are the call's and the others the data's. Over all ranks the even keys
 * are minimised and the odd ones maximised, so ranks agree if each pair ends with one hash, and otherwise it names two that differ.
 */
#define AA_RANK_BITS 24
typedef struct {
    uint64_t keys[4];
    const char *texts[4]; /* for the error, if that key is one of the two */
    const aa_field *fields; /* the values that travel with the keys */
    int32_t field_count;
    int64_t count; /* if not 0, MPI's own allreduce follows */
    aa_handle type, op;
} aa_signature;

typedef union {
    struct {
        uint64_t keys[4];
        int64_t widest; /* the type of an AA_NUMBER's cell */
        aa_cell cells[AA_MAX_CELLS];
    };
    char texts[2][AA_TEXT_BYTES];
} aa_envelope;

typedef struct {
    aa_handle main, side;
    int32_t rank, size;
    int32_t first_body_tag, body_tags; /* there are so many for each of the two communicators' headers */
    int32_t next_body[2];
    _Atomic int64_t balance; /* messages sent, less those received; over all processes, how many are under way */
    aa_envelope mine, theirs; /* collectives run one at a time */
} aa_comm;

enum aa_request_kind {
    AA_TURN, /* only a place in an order; Python does the work */
    AA_SEND,
    AA_RECEIVE,
    AA_COLLECTIVE,
    AA_FOREIGN, /* mpi4py has posted it */
};

typedef struct {
    int32_t kind;
    aa_comm *comm;
    int32_t peer, tag; /* as MPI knows them */
    aa_header header;  /* what to send, or the label and the most bytes to take */
    int64_t item_bytes;
    const aa_signature *signature;
    void *context; /* the GPU's, if the data is there */
    bool on_side;
    bool is_checked;    /* a message has a header, and a collective compares its signature */
    bool is_body;       /* of a message whose header has been received */
    bool header_only;   /* leave the body to Python */
    bool must_fill;     /* a shorter message is an error */
    bool in_background; /* nobody is waiting, so it is no reason to poll */
} aa_request_spec;

enum aa_request_state { AA_NOT_BEGUN, AA_READY, AA_POSTED, AA_ENDED };

enum aa_request_error {
    AA_MPI_ERROR = 1,
    AA_CANCELLED,
    AA_BROKEN,
    AA_MISFIT, /* the message is not what its receive takes */
    AA_DISAGREEMENT,
    AA_OUT_OF_MEMORY,
    AA_UNMATCHED, /* a receive that the end of MPI took back */
    AA_FINALISED,
};

typedef atomic_bool aa_flag;
typedef struct aa_request aa_request;
typedef struct aa_program aa_program;

/* Room for one place in an order. It belongs to the later request and is linked into the earlier one's list. */
typedef struct aa_link {
    aa_request *request;
    struct aa_link *next;
} aa_link;

struct aa_request {
    const aa_request_spec *spec;
    char *data, *result;
    const aa_flag *is_broken; /* if that is set by its turn, it fails instead */

    aa_link *followers;
    int32_t blockers;
    bool has_yielded;       /* its followers may go, once its own blockers have */
    atomic_bool has_passed; /* and they have been told */
    atomic_bool is_over;    /* the runtime will not touch it again */
    _Atomic uint8_t state;

    aa_handle handles[2]; /* tested from the last to the first */
    int32_t handle_count, phase;
    int32_t round; /* of a collective's comparison; a receive keeps its message's source here */
    int64_t moved;
    char *packet;
    bool is_cancelling, is_abandoned, is_misfit;

    int32_t error, mpi_error;
    aa_header received;
    _Atomic int64_t begun_at;

    aa_program *waiter;
    bool reports, is_reported;
    aa_request *previous, *next; /* among those that are posted */
    aa_request *next_due, *next_report;
};

/* Posts the next handles, or ends the request. Called at its turn, with `status` NULL, and whenever all its handles have ended. */
void aa_take_step(aa_request *, const void *status);
/* Whether it is a receive that has got nothing yet. */
bool aa_is_unmatched(const aa_request *);

/* ---- requests.c: posts each request in its turn, and tests them all ---- */

/* Every MPI call is made under this lock, which nests. MPI may call Python, so never wait for it with the GIL held.
 * Unlocking posts what has got its turn, and runs the jobs that can go on. With `notifies`, reports call aa_notify. */
void aa_lock_mpi(void);
bool aa_try_lock_mpi(void);
void aa_unlock_mpi(bool notifies);
/* After nothing but aa_follow. It calls nothing, so the GIL may be held. */
void aa_unlock_mpi_unchanged(void);

/* These need the lock. */
void aa_follow(aa_request *, aa_link *, aa_request *earlier);
void aa_begin(aa_request *);
/* Takes back a request that no peer has noticed. One that was not posted holds its followers until aa_yield_turn. */
bool aa_cancel(aa_request *);
void aa_yield_turn(aa_request *);
void aa_end_request(aa_request *, int error);
void aa_resume_later(aa_program *);
/* Until the lock is released. NULL asks for whichever the pending requests need. */
void aa_use_context(void *);
/* Poll without pause for about as long as `bytes` may take. */
void aa_expect_flow(int64_t bytes);
/* Takes the requests with `reports` that have got a Python turn, have ended or are over, linked through `next_report`. */
aa_request *aa_take_reports(void);
/* Whether anything is posted that a peer counts on. */
bool aa_owes_peers(void);
/* Takes back the unmatched receives. With `for_good` it gives up the rest, and MPI is not called again. */
void aa_leave_mpi(bool for_good);

/* These do not. */
bool aa_has_reports(void);
bool aa_has_requests(void);
void aa_poll_requests(bool notifies);
/* For a thread that has other work: polls if that has not been done for a while. */
void aa_poll_if_due(void);
/* Whether requests have moved lately, or are expected to. */
bool aa_is_eager(void);
/* How long a thread that waits for requests should sleep between polls; 0 for not at all. */
int64_t aa_poll_pause(void);
/* Between polls without such a pause, leaves the core to whoever needs it: the submitter, or a peer. Gives how long they took. */
int64_t aa_share_core(int64_t waiting_since);
void aa_requests_reset(void);

/* ---- program.c: one job that computes, communicates, and frees its thread while it waits ---- */

#define AA_MAX_SPARES 8
/* Buffers of one size, which runs take when they start rather than when they are submitted. */
typedef struct {
    int64_t bytes;
    _Atomic(char *) spares[AA_MAX_SPARES];
} aa_buffers;

enum aa_step_kind { AA_KERNEL, AA_COPY, AA_BEGIN, AA_AWAIT, AA_TAKE_BUFFER, AA_RETURN_BUFFER };

typedef struct {
    int32_t base; /* among the program's; negative for none */
    int64_t offset;
} aa_address;

#define AA_COPY_WORDS 5
typedef struct {
    int32_t kind;
    int32_t index; /* of a kernel, a request or a buffer's base */
    bool is_heavy; /* only a worker may run it */
    aa_address addresses[2]; /* a copy's destination and source, or a request's data and result */
    aa_work copy;
    int64_t words[AA_COPY_WORDS];
    aa_buffers *buffers;
} aa_step;

struct aa_program {
    const aa_step *steps;
    int32_t step_count, at;
    int64_t passes, pass;
    char **bases;
    const aa_work *kernels;
    /* Those of the last pass, which hold back what was submitted later; and those that all other passes use. */
    aa_request **last_requests, **earlier_requests;
    aa_job *job;
    aa_worker *spare_worker; /* for what is left after a wait, if the job's own is busy */
    int64_t started;         /* the job keeps its submission number until it ends, for its place in the heap */
    atomic_int state;
    aa_request *awaited;
    aa_program *next_resumed;
};

/* Not errors: the job waits for a request, or has come to a heavy step without `scratch`. */
#define AA_SUSPENDED (INT64_MIN + 3)
#define AA_NEEDS_WORKER (INT64_MIN + 4)
/* The error of a job whose request at step `at` has failed. */
#define AA_REQUEST_FAILED (INT64_MIN + 5)

int64_t aa_advance_program(aa_program *, int threads, int priority, aa_scratch *);
/* Has it end with AA_WITHDRAWN, without waiting for its requests. False if it has ended. Needs the lock. */
bool aa_stop_program(aa_program *);
