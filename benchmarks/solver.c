/* The iteration of examples/cg.py on two ranks, by hand: the same three loops, with the halo hidden behind the interior rows.
 * solver.py passes MPI's entry points and handles, so that this builds without mpi.h. */
#include <stdint.h>

typedef uintptr_t handle;
typedef int (*post_fn)(void *, int, handle, int, int, handle, handle *);

typedef struct {
    post_fn isend, irecv;
    int (*iallreduce)(const void *, void *, int, handle, handle, handle, handle *);
    int (*wait)(handle *, void *status);
    handle world, real, sum;
} library;

typedef struct {
    const uint32_t *starts, *columns;
    const double *values, *diagonal;
    double *x, *r, *z, *p, *ap;
    /* The rows from `edge` to `edge + ghosts` are those that the peer needs, and that need its own. */
    int64_t rows, edge, ghosts, peer;
} system;

static double multiply(const system *s, int64_t first, int64_t stop) {
    const double *restrict p = s->p, *restrict values = s->values;
    double *restrict ap = s->ap, p_ap = 0;
    for (int64_t i = first; i < stop; i++) {
        double total = 0;
        for (uint32_t k = s->starts[i]; k < s->starts[i + 1]; k++) total += values[k] * p[s->columns[k]];
        ap[i] = total;
        p_ap += p[i] * total;
    }
    return p_ap;
}

static void descend(const system *s, double alpha, double *sums) {
    double *restrict r = s->r, *restrict z = s->z, rz = 0, rr = 0;
#pragma omp simd reduction(+ : rz, rr)
    for (int64_t i = 0; i < s->rows; i++) {
        r[i] -= alpha * s->ap[i];
        z[i] = r[i] / s->diagonal[i];
        rz += r[i] * z[i];
        rr += r[i] * r[i];
    }
    sums[0] = rz, sums[1] = rr;
}

static void advance(const system *s, double alpha, double beta) {
    double *restrict x = s->x, *restrict p = s->p;
    for (int64_t i = 0; i < s->rows; i++) {
        x[i] += alpha * p[i];
        p[i] = s->z[i] + beta * p[i];
    }
}

static void allreduce(const library *mpi, const double *own, double *all, int count) {
    handle request = 0;
    int64_t status[16];
    mpi->iallreduce(own, all, count, mpi->real, mpi->sum, mpi->world, &request);
    mpi->wait(&request, status);
}

void iterate(const library *mpi, const system *s, int iterations, double rz) {
    while (iterations--) {
        handle incoming = 0, outgoing = 0;
        int64_t status[16];
        double own[2], all[2];
        mpi->irecv(s->p + s->rows, (int)s->ghosts, mpi->real, (int)s->peer, 0, mpi->world, &incoming);
        mpi->isend(s->p + s->edge, (int)s->ghosts, mpi->real, (int)s->peer, 0, mpi->world, &outgoing);
        own[0] = multiply(s, 0, s->edge) + multiply(s, s->edge + s->ghosts, s->rows);
        mpi->wait(&incoming, status);
        mpi->wait(&outgoing, status);
        own[0] += multiply(s, s->edge, s->edge + s->ghosts);
        allreduce(mpi, own, all, 1);
        double alpha = rz / all[0];
        descend(s, alpha, own);
        allreduce(mpi, own, all, 2);
        advance(s, alpha, all[0] / rz);
        rz = all[0];
    }
}
