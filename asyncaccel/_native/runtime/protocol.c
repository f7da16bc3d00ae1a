/* The steps of each kind of request. All of it runs under the lock of requests.c.
 *
 * Ranks compare a collective's signature by recursive doubling over plain messages. MPI's own allreduce with an operator of ours
 * would be slower, and could not be taken back when a peer never comes.
 */
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "requests.h"

#define INLINE_BYTES ((int64_t)(AA_PACKET_BYTES - sizeof(aa_header)))

enum phase { START, FIRST_PART, BODY, COMPARING, EXPLAINING, REDUCING };

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static aa_handle communicator_of(const aa_request_spec *spec) { return spec->on_side ? spec->comm->side : spec->comm->main; }

static aa_handle *new_handle(aa_request *request) {
    aa_handle *handle = &request->handles[request->handle_count++];
    *handle = 0;
    return handle;
}

/* Takes what a posting call has returned. */
static bool posted(aa_request *request, int code) {
    if (code) request->mpi_error = code, aa_end_request(request, AA_MPI_ERROR);
    return !code;
}

static bool send(aa_request *request, const void *data, int64_t bytes, int peer, int tag, aa_handle comm) {
    return posted(request, aa_mpi.isend(data, (int)bytes, aa_mpi.byte, peer, tag, comm, new_handle(request)));
}

static bool receive(aa_request *request, void *data, int64_t bytes, int peer, int tag, aa_handle comm) {
    peer = peer == AA_ANY ? aa_mpi.any_source : peer, tag = tag == AA_ANY ? aa_mpi.any_tag : tag;
    return posted(request, aa_mpi.irecv(data, (int)bytes, aa_mpi.byte, peer, tag, comm, new_handle(request)));
}

static bool take_packet(aa_request *request) {
    if (!request->packet && !(request->packet = malloc(AA_PACKET_BYTES))) aa_end_request(request, AA_OUT_OF_MEMORY);
    return request->packet != NULL;
}

/* ---- messages ---- */

/* A body that no int can count goes in pieces, one after another. */
static void move_body(aa_request *request, int peer) {
    int64_t piece = smaller(request->received.bytes - request->moved, aa_mpi.max_count);
    char *data = request->data + request->moved;
    aa_handle side = request->spec->comm->side;
    request->moved += piece, request->phase = BODY;
    if (!piece) aa_end_request(request, request->is_misfit ? AA_MISFIT : 0);
    else if (request->spec->kind == AA_SEND) send(request, data, piece, peer, request->received.body_tag, side);
    else aa_expect_flow(piece), receive(request, data, piece, peer, request->received.body_tag, side);
}

static void start_sending(aa_request *request) {
    const aa_request_spec *spec = request->spec;
    aa_comm *comm = spec->comm;
    int64_t bytes = spec->header.bytes;
    request->phase = BODY, request->received = spec->header, request->moved = bytes;
    if (!spec->is_checked) {
        if (!send(request, request->data, bytes, spec->peer, spec->tag, communicator_of(spec))) return;
    } else {
        if (!take_packet(request)) return;
        bool is_inline = !bytes || (bytes <= INLINE_BYTES && !spec->context);
        if (!is_inline) {
            int32_t *next = &comm->next_body[spec->on_side];
            request->received.body_tag = comm->first_body_tag + spec->on_side * comm->body_tags + *next;
            *next = (*next + 1) % comm->body_tags;
        } else if (bytes) {
            memcpy(request->packet + sizeof(aa_header), request->data, (size_t)bytes);
        }
        memcpy(request->packet, &request->received, sizeof(aa_header));
        int64_t length = (int64_t)sizeof(aa_header) + (is_inline ? bytes : 0);
        if (!send(request, request->packet, length, spec->peer, spec->tag, communicator_of(spec))) return;
        if (!is_inline) request->moved = 0, move_body(request, spec->peer);
    }
    comm->balance++;
    aa_yield_turn(request);
}

static void start_receiving(aa_request *request) {
    const aa_request_spec *spec = request->spec;
    request->phase = FIRST_PART, request->moved = 0;
    if (spec->is_body) {
        request->received = spec->header, request->received.body_tag = spec->tag, request->round = spec->peer;
        move_body(request, spec->peer);
    } else if (!spec->is_checked) {
        receive(request, request->data, spec->header.bytes, spec->peer, spec->tag, communicator_of(spec));
    } else if (take_packet(request)) {
        receive(request, request->packet, AA_PACKET_BYTES, spec->peer, spec->tag, communicator_of(spec));
    }
    aa_yield_turn(request);
}

static int field_of(const void *status, int offset) {
    int value;
    memcpy(&value, (const char *)status + offset, sizeof value);
    return value;
}

static bool fits(const aa_request_spec *spec, const aa_header *header) {
    if (spec->must_fill ? header->bytes != spec->header.bytes : header->bytes > spec->header.bytes) return false;
    if (!header->bytes) return true;
    return spec->is_checked ? !memcmp(header->label, spec->header.label, AA_LABEL_BYTES) : header->bytes % spec->item_bytes == 0;
}

/* For a message that does not fit its receive. The body must be received even so, or its sender would wait for ever. */
static void discard_body(aa_request *request, int source) {
    char *room = realloc(request->packet, (size_t)request->received.bytes + AA_PACKET_BYTES);
    if (!room) return aa_end_request(request, AA_OUT_OF_MEMORY);
    request->data = request->packet = room, request->is_misfit = true;
    move_body(request, source);
}

static void first_part_arrived(aa_request *request, const void *status) {
    const aa_request_spec *spec = request->spec;
    aa_header *header = &request->received;
    int source = request->round = field_of(status, aa_mpi.source_offset), count = 0;
    spec->comm->balance--;
    request->phase = BODY;
    if (spec->is_checked) {
        memcpy(header, request->packet, sizeof *header);
    } else {
        aa_mpi.get_count(status, aa_mpi.byte, &count);
        *header = (aa_header){.bytes = count, .source = source, .tag = field_of(status, aa_mpi.tag_offset)};
    }
    if (spec->header_only) {
        aa_end_request(request, 0);
    } else if (!fits(spec, header)) {
        header->body_tag ? discard_body(request, source) : aa_end_request(request, AA_MISFIT);
    } else if (header->body_tag) {
        move_body(request, source);
    } else {
        if (spec->is_checked && header->bytes) memcpy(request->data, request->packet + sizeof *header, (size_t)header->bytes);
        aa_end_request(request, 0);
    }
}

bool aa_is_unmatched(const aa_request *request) {
    return request->spec->kind == AA_RECEIVE && request->state == AA_POSTED && request->phase == FIRST_PART;
}

/* ---- collectives ---- */

static uint64_t hash_in(uint64_t key) { return key >> AA_RANK_BITS; }

/* The first key of the pair that shows a disagreement, or -1. A rank with no say about the data leaves that pair inverted. */
static int disputed_pair(const uint64_t *keys) {
    return hash_in(keys[0]) != hash_in(keys[1]) ? 0 : hash_in(keys[2]) < hash_in(keys[3]) ? 2 : -1;
}

static int load_envelope(aa_request *request) {
    const aa_signature *signature = request->spec->signature;
    aa_envelope *mine = &request->spec->comm->mine;
    int cells = 0;
    memcpy(mine->keys, signature->keys, sizeof mine->keys);
    for (const aa_field *field = signature->fields; field < signature->fields + signature->field_count; field++) {
        mine->widest = field->from;
        for (int k = 0; k < field->count; k++, cells++) {
            mine->cells[cells] = aa_load(field->from, request->data + field->offset + k * aa_size_of(field->from));
            /* A kernel's total is wider than its result. Rounding it here gives the bits that Python's way does. */
            if (field->to == AA_F4) mine->cells[cells].real = (float)mine->cells[cells].real;
        }
    }
    return cells;
}

static void widen(aa_envelope *envelope, int64_t type) {
    if (type == AA_F8 && envelope->widest != AA_F8) envelope->cells[0].real = (double)envelope->cells[0].signed_;
    envelope->widest = type;
}

/* Two ranks that swap envelopes must end with the same bits, whichever is `mine`. */
static void merge_envelopes(const aa_signature *signature, aa_envelope *mine, aa_envelope *theirs) {
    for (int k = 0; k < 4; k++)
        if (k % 2 ? theirs->keys[k] > mine->keys[k] : theirs->keys[k] < mine->keys[k]) mine->keys[k] = theirs->keys[k];
    if (disputed_pair(mine->keys) >= 0) return;
    int cell = 0;
    for (const aa_field *field = signature->fields; field < signature->fields + signature->field_count; field++) {
        int type = field->from;
        if (field->to == AA_NUMBER) {
            type = (int)(mine->widest > theirs->widest ? mine->widest : theirs->widest);
            widen(mine, type), widen(theirs, type);
        }
        for (int k = 0; k < field->count; k++, cell++)
            mine->cells[cell] = aa_combine(field->op, type, mine->cells[cell], theirs->cells[cell]);
    }
}

static void store_envelope(aa_request *request) {
    const aa_signature *signature = request->spec->signature;
    const aa_envelope *mine = &request->spec->comm->mine;
    int cell = 0;
    for (const aa_field *field = signature->fields; field < signature->fields + signature->field_count; field++) {
        char *result = request->result + field->result_offset;
        if (field->to == AA_NUMBER) memcpy(result, &mine->widest, 8), memcpy(result + 8, &mine->cells[cell++], 8);
        else for (int k = 0; k < field->count; k++) aa_store(field->to, result + k * aa_size_of(field->to), mine->cells[cell++]);
    }
}

/* The ranks past the greatest power of two give their part to one of the first in round 0, and get the result from there.
 * Gives false after the last round. */
static bool find_partners(const aa_comm *comm, int round, int *to, int *from) {
    int doubling = 1, rounds = 0;
    while (doubling <= comm->size / 2) doubling *= 2, rounds++;
    int extra = comm->rank + doubling < comm->size ? comm->rank + doubling : -1;
    if (comm->rank >= doubling) *to = *from = round ? -1 : comm->rank - doubling;
    else if (round == 0) *to = -1, *from = extra;
    else if (round <= rounds) *to = *from = comm->rank ^ 1 << (round - 1);
    else *to = extra, *from = -1;
    return round <= rounds + 1;
}

/* Takes in what the last round has brought, and posts the next. False if there is none. */
static bool exchange(aa_request *request) {
    aa_comm *comm = request->spec->comm;
    int to, from;
    if (request->round >= 0 && find_partners(comm, request->round, &to, &from) && from >= 0) {
        if (request->round == 0 && to >= 0) comm->mine = comm->theirs;
        else if (request->phase == COMPARING) merge_envelopes(request->spec->signature, &comm->mine, &comm->theirs);
        else for (int k = 0; k < 2; k++) if (comm->theirs.texts[k][0]) memcpy(comm->mine.texts[k], comm->theirs.texts[k], AA_TEXT_BYTES);
    }
    while (find_partners(comm, ++request->round, &to, &from)) {
        if (from >= 0 && !receive(request, &comm->theirs, sizeof comm->theirs, from, AA_AGREEMENT_TAG, comm->side)) return true;
        if (to >= 0) send(request, &comm->mine, request->moved, to, AA_AGREEMENT_TAG, comm->side);
        if (to >= 0 || from >= 0) return true;
    }
    return false;
}

/* All ranks know that they disagree, so they can go round once more, with the words for the error. */
static void start_explaining(aa_request *request, int pair) {
    const aa_signature *signature = request->spec->signature;
    aa_envelope *mine = &request->spec->comm->mine;
    uint64_t keys[2] = {mine->keys[pair], mine->keys[pair + 1]};
    memset(mine, 0, sizeof *mine);
    for (int k = 0; k < 2; k++)
        if (keys[k] == signature->keys[pair + k]) strncpy(mine->texts[k], signature->texts[pair + k], AA_TEXT_BYTES - 1);
    request->phase = EXPLAINING, request->round = -1, request->moved = sizeof mine->texts;
}

static void start_reducing(aa_request *request) {
    const aa_signature *signature = request->spec->signature;
    aa_handle main = request->spec->comm->main, *handle = new_handle(request);
    request->phase = REDUCING;
    if (request->spec->is_checked) aa_expect_flow(request->spec->header.bytes);
    int code = signature->count ? aa_mpi.iallreduce(request->data, request->result, (int)signature->count, signature->type,
                                                    signature->op, main, handle)
                                : aa_mpi.ibarrier(main, handle);
    if (posted(request, code)) aa_yield_turn(request);
}

static void advance_collective(aa_request *request) {
    const aa_request_spec *spec = request->spec;
    if (request->phase == START) {
        if (!spec->is_checked) return start_reducing(request);
        request->moved = (int64_t)offsetof(aa_envelope, cells) + load_envelope(request) * (int64_t)sizeof(aa_cell);
        request->phase = COMPARING, request->round = -1;
    }
    if (request->phase == COMPARING) {
        if (exchange(request)) return;
        int pair = disputed_pair(spec->comm->mine.keys);
        if (pair >= 0) start_explaining(request, pair);
        else if (spec->signature->count) return start_reducing(request);
        else if (!request->is_abandoned) store_envelope(request);
    }
    if (request->phase != EXPLAINING) return aa_end_request(request, 0);
    if (exchange(request) || !take_packet(request)) return;
    memcpy(request->packet, spec->comm->mine.texts, AA_PACKET_BYTES);
    aa_end_request(request, AA_DISAGREEMENT);
}

void aa_take_step(aa_request *request, const void *status) {
    const aa_request_spec *spec = request->spec;
    if (spec->kind == AA_COLLECTIVE) {
        advance_collective(request);
    } else if (spec->kind == AA_FOREIGN) {
        if (status) aa_end_request(request, 0);
        else request->handle_count = 1, aa_expect_flow(spec->is_body ? spec->header.bytes : 0);
    } else if (request->phase == START) {
        spec->kind == AA_SEND ? start_sending(request) : start_receiving(request);
    } else if (request->phase == FIRST_PART) {
        first_part_arrived(request, status);
    } else {
        move_body(request, spec->kind == AA_SEND ? spec->peer : request->round);
    }
}
