/* Preloaded over an MPI that knows nothing of CUDA, this makes it take device memory, on the terms of UCX before 1.19.
 *
 * That library copies in whichever context is current on the calling thread, and does so inside any call that makes progress, not
 * only in those that name the request. So the process aborts here, with the reason, unless
 *   - a call that posts, tests or cancels a request has the context of its buffers' GPU current, and
 *   - while such a request is pending, every other post, test and probe has the context of some GPU whose memory MPI has been given.
 *
 * A device buffer is downloaded when it is posted, and uploaded by the test that ends its request. A call that is not defined here
 * gets the device pointer itself, and crashes on it as any unaware MPI does. Only MPI_Test and MPI_Testany end a request.
 * It uses the driver's public calls alone, so it works on a GPU as it does on the simulated driver.
 */
#include <dlfcn.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FAIL(...) (fprintf(stderr, "CUDA-aware MPI: " __VA_ARGS__), fputc('\n', stderr), abort())

/* From cuda.h, which a machine with a GPU need not have. */
enum { MEMORY_TYPE = 2, IS_MANAGED = 8, DEVICE_ORDINAL = 9, DEVICE_MEMORY = 2, NON_BLOCKING = 1 };
enum { NO_GPU = -1, MOST_GPUS = 64 };

static int (*cuPointerGetAttribute)(void *, int, const void *);
static int (*cuCtxGetDevice)(int *);
static int (*cuStreamCreate)(void **, unsigned);
static int (*cuMemcpyAsync)(void *, const void *, size_t, void *);
static int (*cuStreamSynchronize)(void *);

typedef struct {
    void *device, *host;
    size_t bytes;
} mirror;

typedef struct transfer {
    const char *call;
    int gpu;
    mirror source, target;
    MPI_Request request;
    struct transfer *next;
} transfer;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static transfer *pending;
static void *streams[MOST_GPUS]; /* of the GPUs whose memory has been posted */
static long device_posts;

int MPIX_Query_cuda_support(void) { return 1; }

/* For tests: how many calls have been given device memory. */
long cuda_aware_posts(void) { return device_posts; }

/* ---- the driver ---- */

static void load_driver(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) FAIL("%s", dlerror());
#define LOAD(name) name = dlsym(driver, #name)
    LOAD(cuPointerGetAttribute), LOAD(cuCtxGetDevice), LOAD(cuStreamCreate), LOAD(cuMemcpyAsync), LOAD(cuStreamSynchronize);
}

static int gpu_of(const void *address) {
    int type = 0, is_managed = 0, gpu = NO_GPU;
    if (cuPointerGetAttribute(&type, MEMORY_TYPE, address) || type != DEVICE_MEMORY) return NO_GPU;
    cuPointerGetAttribute(&is_managed, IS_MANAGED, address);
    if (!is_managed) cuPointerGetAttribute(&gpu, DEVICE_ORDINAL, address);
    return gpu;
}

static int current_gpu(void) {
    int gpu;
    return cuCtxGetDevice(&gpu) ? NO_GPU : gpu;
}

static void refuse(const char *call, const char *relation, int gpu) {
    int current = current_gpu();
    if (current == NO_GPU) FAIL("%s %s memory of GPU %d, and no context is current", call, relation, gpu);
    FAIL("%s %s memory of GPU %d, and the context of GPU %d is current", call, relation, gpu, current);
}

static void need_context(const char *call, int gpu) {
    if (current_gpu() != gpu) refuse(call, "is given", gpu);
}

static void copy(void *to, const void *from, size_t bytes, int gpu) {
    int error = streams[gpu] ? 0 : cuStreamCreate(&streams[gpu], NON_BLOCKING);
    if (error || (error = cuMemcpyAsync(to, from, bytes, streams[gpu])) || (error = cuStreamSynchronize(streams[gpu])))
        FAIL("copying %zu bytes from %p to %p failed with CUDA error %d", bytes, from, to, error);
}

/* ---- transfers ---- */

static void enter(void) {
    pthread_mutex_lock(&lock);
    if (!cuCtxGetDevice) load_driver();
}

/* Every call here makes progress, which may have moved any pending request on. */
static int leave(const char *call, int code) {
    int current = current_gpu();
    if (pending && (current == NO_GPU || !streams[current])) refuse(call, "may move a pending request's", pending->gpu);
    pthread_mutex_unlock(&lock);
    return code;
}

/* Gives what the library gets in place of `buffer`. A target is downloaded too, so that what no message fills stays as it was. */
static void *on_host(transfer *owner, mirror *side, const void *buffer, size_t bytes) {
    int gpu = bytes && buffer != MPI_IN_PLACE ? gpu_of(buffer) : NO_GPU;
    if (gpu == NO_GPU) return (void *)buffer;
    need_context(owner->call, owner->gpu = gpu);
    *side = (mirror){(void *)buffer, malloc(bytes), bytes};
    copy(side->host, buffer, bytes, gpu);
    return side->host;
}

static void finish(const transfer *ended) {
    if (ended->target.bytes) copy(ended->target.device, ended->target.host, ended->target.bytes, ended->gpu);
    free(ended->source.host), free(ended->target.host);
}

static int posted(transfer *made, const MPI_Request *request, int code) {
    if (made->gpu == NO_GPU) return leave(made->call, code);
    device_posts++;
    /* MPICH gives one and the same handle to all requests that end at once, so those cannot be looked up later. */
    int has_ended = code != MPI_SUCCESS;
    if (!has_ended) PMPI_Request_get_status(*request, &has_ended, MPI_STATUS_IGNORE);
    if (has_ended) {
        finish(made);
    } else {
        made->request = *request, made->next = pending;
        pending = memcpy(malloc(sizeof *made), made, sizeof *made);
    }
    return leave(made->call, code);
}

/* Gives the link that leads to the request's transfer, or to nothing. */
static transfer **checked(const char *call, MPI_Request request) {
    transfer **link = &pending;
    while (*link && (*link)->request != request) link = &(*link)->next;
    if (*link) need_context(call, (*link)->gpu);
    return link;
}

static void deliver(const char *call, MPI_Request request) {
    transfer **link = checked(call, request), *ended = *link;
    if (!ended) return;
    *link = ended->next;
    finish(ended), free(ended);
}

/* ---- posting ---- */

/* From a buffer's start to the end of `count` items at `offset`. */
static size_t reach(MPI_Count count, MPI_Datatype type, MPI_Count offset) {
    MPI_Count lower, extent, true_lower, true_extent;
    if (count <= 0) return 0;
    PMPI_Type_get_extent_x(type, &lower, &extent), PMPI_Type_get_true_extent_x(type, &true_lower, &true_extent);
    return (size_t)(offset + (count - 1) * extent + true_lower + true_extent);
}

static size_t larger(size_t a, size_t b) { return a > b ? a : b; }

static int size_of(MPI_Comm comm) {
    int size;
    return PMPI_Comm_size(comm, &size), size;
}

#define BEGIN                                          \
    transfer made = {.call = __func__, .gpu = NO_GPU}; \
    enter()
#define SOURCE(buffer, bytes) on_host(&made, &made.source, buffer, bytes)
#define TARGET(buffer, bytes) on_host(&made, &made.target, buffer, bytes)
#define POST(name, ...) return posted(&made, request, PMPI_##name(__VA_ARGS__, request))

#define DEFINE_POSTS(c, Count, Offset)                                                                                              \
    int MPI_Isend##c(const void *data, Count count, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Request *request) {    \
        BEGIN;                                                                                                                      \
        POST(Isend##c, SOURCE(data, reach(count, type, 0)), count, type, peer, tag, comm);                                          \
    }                                                                                                                               \
    int MPI_Irecv##c(void *data, Count count, MPI_Datatype type, int peer, int tag, MPI_Comm comm, MPI_Request *request) {          \
        BEGIN;                                                                                                                      \
        POST(Irecv##c, TARGET(data, reach(count, type, 0)), count, type, peer, tag, comm);                                          \
    }                                                                                                                               \
    int MPI_Imrecv##c(void *data, Count count, MPI_Datatype type, MPI_Message *message, MPI_Request *request) {                     \
        BEGIN;                                                                                                                      \
        POST(Imrecv##c, TARGET(data, reach(count, type, 0)), count, type, message);                                                 \
    }                                                                                                                               \
    int MPI_Ibcast##c(void *data, Count count, MPI_Datatype type, int root, MPI_Comm comm, MPI_Request *request) {                  \
        BEGIN;                                                                                                                      \
        int rank;                                                                                                                   \
        PMPI_Comm_rank(comm, &rank);                                                                                                \
        size_t bytes = reach(count, type, 0);                                                                                       \
        POST(Ibcast##c, rank == root ? SOURCE(data, bytes) : TARGET(data, bytes), count, type, root, comm);                         \
    }                                                                                                                               \
    int MPI_Iallgather##c(const void *out, Count sent, MPI_Datatype out_type, void *in, Count got, MPI_Datatype in_type,            \
                          MPI_Comm comm, MPI_Request *request) {                                                                    \
        BEGIN;                                                                                                                      \
        POST(Iallgather##c, SOURCE(out, reach(sent, out_type, 0)), sent, out_type,                                                  \
             TARGET(in, reach(got * size_of(comm), in_type, 0)), got, in_type, comm);                                               \
    }                                                                                                                               \
    int MPI_Ialltoall##c(const void *out, Count sent, MPI_Datatype out_type, void *in, Count got, MPI_Datatype in_type,             \
                         MPI_Comm comm, MPI_Request *request) {                                                                     \
        BEGIN;                                                                                                                      \
        POST(Ialltoall##c, SOURCE(out, reach(sent * size_of(comm), out_type, 0)), sent, out_type,                                   \
             TARGET(in, reach(got * size_of(comm), in_type, 0)), got, in_type, comm);                                               \
    }                                                                                                                               \
    int MPI_Ialltoallv##c(const void *out, const Count *sent, const Offset *from, MPI_Datatype out_type, void *in,                  \
                          const Count *got, const Offset *to, MPI_Datatype in_type, MPI_Comm comm, MPI_Request *request) {          \
        BEGIN;                                                                                                                      \
        size_t out_bytes = 0, in_bytes = 0;                                                                                         \
        for (int k = 0; k < size_of(comm); k++) {                                                                                   \
            if (sent[k]) out_bytes = larger(out_bytes, reach(from[k] + sent[k], out_type, 0));                                      \
            if (got[k]) in_bytes = larger(in_bytes, reach(to[k] + got[k], in_type, 0));                                             \
        }                                                                                                                           \
        POST(Ialltoallv##c, SOURCE(out, out_bytes), sent, from, out_type, TARGET(in, in_bytes), got, to, in_type, comm);            \
    }                                                                                                                               \
    int MPI_Ialltoallw##c(const void *out, const Count *sent, const Offset *from, const MPI_Datatype *out_types, void *in,          \
                          const Count *got, const Offset *to, const MPI_Datatype *in_types, MPI_Comm comm, MPI_Request *request) {  \
        BEGIN;                                                                                                                      \
        size_t out_bytes = 0, in_bytes = 0;                                                                                         \
        for (int k = 0; k < size_of(comm); k++) {                                                                                   \
            out_bytes = larger(out_bytes, reach(sent[k], out_types[k], from[k]));                                                   \
            in_bytes = larger(in_bytes, reach(got[k], in_types[k], to[k]));                                                         \
        }                                                                                                                           \
        POST(Ialltoallw##c, SOURCE(out, out_bytes), sent, from, out_types, TARGET(in, in_bytes), got, to, in_types, comm);          \
    }

DEFINE_POSTS(, int, int)
#if MPI_VERSION >= 4 /* mpi4py then calls the forms with large counts */
DEFINE_POSTS(_c, MPI_Count, MPI_Aint)
#endif

/* ---- progress ---- */

int MPI_Test(MPI_Request *request, int *flag, MPI_Status *status) {
    MPI_Request before = *request;
    enter(), checked(__func__, before);
    int code = PMPI_Test(request, flag, status);
    if (*request != before) deliver(__func__, before);
    return leave(__func__, code);
}

int MPI_Testany(int count, MPI_Request *requests, int *index, int *flag, MPI_Status *status) {
    MPI_Request before[count + 1];
    enter();
    for (int k = 0; k < count; k++) checked(__func__, before[k] = requests[k]);
    int code = PMPI_Testany(count, requests, index, flag, status);
    for (int k = 0; k < count; k++)
        if (requests[k] != before[k]) deliver(__func__, before[k]);
    return leave(__func__, code);
}

int MPI_Cancel(MPI_Request *request) {
    enter(), checked(__func__, *request);
    return leave(__func__, PMPI_Cancel(request));
}

int MPI_Iprobe(int peer, int tag, MPI_Comm comm, int *flag, MPI_Status *status) {
    enter();
    return leave(__func__, PMPI_Iprobe(peer, tag, comm, flag, status));
}

int MPI_Improbe(int peer, int tag, MPI_Comm comm, int *flag, MPI_Message *message, MPI_Status *status) {
    enter();
    return leave(__func__, PMPI_Improbe(peer, tag, comm, flag, message, status));
}
