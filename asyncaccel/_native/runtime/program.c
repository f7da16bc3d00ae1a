/* A program is a list of steps, such as: pack, begin a send, begin a receive, await both, unpack. A replay repeats its list. */
#include <stdlib.h>
#include <string.h>

#include "requests.h"

enum state { GOING, STOPPED, OVER };

static char *address_of(const aa_program *program, aa_address address) {
    return address.base < 0 ? NULL : program->bases[address.base] + address.offset;
}

static aa_request *request_of(const aa_program *program, const aa_step *step) {
    return (program->pass + 1 == program->passes ? program->last_requests : program->earlier_requests)[step->index];
}

static int64_t copy(const aa_program *program, const aa_step *step, int threads, int priority, aa_scratch *scratch) {
    int64_t words[AA_COPY_WORDS];
    memcpy(words, step->words, sizeof words);
    for (int k = 0; k < 2; k++) words[k] = (intptr_t)address_of(program, step->addresses[k]);
    aa_work work = step->copy;
    work.words = words;
    return step->is_heavy ? aa_run(&work, threads, priority, scratch) : work.routine->chunk(words, 0, work.count, NULL);
}

static void begin(aa_program *program, const aa_step *step) {
    aa_request *request = request_of(program, step);
    aa_lock_mpi();
    if (program->state == GOING) {
        request->data = address_of(program, step->addresses[0]), request->result = address_of(program, step->addresses[1]);
        aa_begin(request);
    }
    aa_unlock_mpi(true);
}

static int64_t await(aa_program *program, aa_request *request) {
    if (request->state != AA_ENDED) {
        aa_lock_mpi();
        bool has_ended = request->state == AA_ENDED, waits = !has_ended && program->state == GOING;
        if (waits) request->waiter = program, program->awaited = request;
        aa_unlock_mpi(true);
        if (!has_ended) return waits ? AA_SUSPENDED : AA_WITHDRAWN;
    }
    return request->error ? AA_REQUEST_FAILED : 0;
}

static int64_t take_buffer(aa_buffers *buffers, char **base) {
    for (int k = 0; k < AA_MAX_SPARES; k++)
        if (buffers->spares[k] && (*base = atomic_exchange(&buffers->spares[k], NULL))) return 0;
    return (*base = malloc((size_t)buffers->bytes)) ? 0 : AA_NO_MEMORY;
}

static void return_buffer(aa_buffers *buffers, char **base) {
    for (int k = 0; k < AA_MAX_SPARES && *base; k++) *base = atomic_exchange(&buffers->spares[k], *base);
    free(*base);
    *base = NULL;
}

static int64_t run_step(aa_program *program, const aa_step *step, int threads, int priority, aa_scratch *scratch) {
    switch (step->kind) {
    case AA_KERNEL: {
        const aa_work *work = &program->kernels[step->index];
        return work->routine ? aa_run(work, threads, priority, scratch) : 0;
    }
    case AA_COPY: return copy(program, step, threads, priority, scratch);
    case AA_BEGIN: return begin(program, step), 0;
    case AA_AWAIT: return await(program, request_of(program, step));
    case AA_TAKE_BUFFER: return take_buffer(step->buffers, &program->bases[step->index]);
    default: return return_buffer(step->buffers, &program->bases[step->index]), 0;
    }
}

int64_t aa_advance_program(aa_program *program, int threads, int priority, aa_scratch *scratch) {
    int64_t error = 0;
    while (!error && program->pass < program->passes) {
        const aa_step *step = &program->steps[program->at];
        /* Light steps run on the thread that made them ready, which may be an event loop's. A replay whose requests all end at
         * once would keep that thread until its last pass, so each later pass begins on a worker. */
        bool is_heavy = step->is_heavy || (program->pass && !program->at);
        if (program->state != GOING || aa_is_halted()) error = AA_WITHDRAWN;
        else if (is_heavy && !scratch) return AA_NEEDS_WORKER;
        else error = run_step(program, step, threads, priority, scratch);
        if (error == AA_SUSPENDED) return error;
        if (!error && ++program->at == program->step_count) program->at = 0, program->pass++;
    }
    return atomic_exchange(&program->state, OVER) == STOPPED && !error ? AA_WITHDRAWN : error;
}

bool aa_stop_program(aa_program *program) {
    if (!atomic_compare_exchange_strong(&program->state, &(int){GOING}, STOPPED)) return false;
    if (program->awaited) aa_resume_later(program);
    return true;
}
