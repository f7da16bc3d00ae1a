# Python's side of runtime/requests.h: MPI's table, requests, and the order of their posting.
#
# Everything here needs the graph's lock.

#: The names of the table's functions, after "MPI_", in its order.
MPI_FUNCTIONS = "Isend Irecv Iallreduce Ibarrier Testany Cancel Test_cancelled Get_count".split()
MAX_CELLS, LABEL_BYTES, TEXT_BYTES = AA_MAX_CELLS, AA_LABEL_BYTES, AA_TEXT_BYTES
RANK_BITS = AA_RANK_BITS

cpdef enum RequestKind:
    TURN = AA_TURN
    SEND = AA_SEND
    RECEIVE = AA_RECEIVE
    COLLECTIVE = AA_COLLECTIVE
    FOREIGN = AA_FOREIGN

cpdef enum RequestError:
    MPI_ERROR = AA_MPI_ERROR
    CANCELLED = AA_CANCELLED
    BROKEN = AA_BROKEN
    MISFIT = AA_MISFIT
    DISAGREEMENT = AA_DISAGREEMENT
    OUT_OF_MEMORY = AA_OUT_OF_MEMORY
    UNMATCHED = AA_UNMATCHED
    FINALISED = AA_FINALISED

#: Whether `set_mpi_table` has been called. Until then no step can call MPI, so ranks that are
#: threads of one process need not release the GIL around each.
cdef bint has_mpi
#: Requests that were withdrawn before their turn. They yield it once the graph's change is
#: complete, or else followers that are being withdrawn too would be posted.
cdef list to_yield = []


def set_mpi_table(functions, byte, any_source, any_tag, handle_bytes, source_offset, tag_offset):
    global has_mpi
    cdef int k
    for k, address in enumerate(functions):
        (<uintptr_t *>&aa_mpi)[k] = address
    aa_mpi.byte, aa_mpi.any_source, aa_mpi.any_tag = byte, any_source, any_tag
    aa_mpi.handle_bytes = handle_bytes
    aa_mpi.source_offset, aa_mpi.tag_offset = source_offset, tag_offset
    aa_mpi.max_count, has_mpi = INT32_MAX, True


def set_max_count(int count):
    """Lets tests reach the code for messages of 2 GiB and more with small ones."""
    aa_mpi.max_count = count


cdef inline void lock_mpi() noexcept:
    if not aa_try_lock_mpi():
        with nogil:
            aa_lock_mpi()


cdef inline void unlock_mpi() noexcept:
    if not has_mpi:
        aa_unlock_mpi(False)
        return
    with nogil:
        aa_unlock_mpi(False)


@cython.final
cdef class MpiLock:
    """Held around each call of mpi4py, since workers call MPI too."""

    def __enter__(self):
        lock_mpi()
        aa_use_context(NULL)

    def __exit__(self, kind, error, traceback):
        unlock_mpi()


mpi_lock = MpiLock()


def poll_requests():
    """Also those in the background, which `progress` leaves out if there are no others."""
    with nogil:
        aa_poll_requests(False)


def owes_peers():
    with mpi_lock:
        return aa_owes_peers()


cpdef leave_mpi(bint for_good):
    with nogil:
        aa_lock_mpi()
        aa_leave_mpi(for_good)
        aa_unlock_mpi(False)


@cython.final
cdef class Communicator:
    """The processes of a Comm. Bodies take the tags from `first_body_tag` to `max_tag`."""

    cdef aa_comm comm

    def __init__(self, aa_handle main, int rank, int size, int first_body_tag, int max_tag):
        self.comm.main, self.comm.rank, self.comm.size = main, rank, size
        self.comm.first_body_tag = first_body_tag
        self.comm.body_tags = (max_tag - first_body_tag) // 2

    def set_side(self, aa_handle side):
        self.comm.side = side

    def count_messages(self, int64_t sent):
        """Note messages that mpi4py has sent, or with a minus received, and give the balance."""
        with mpi_lock:
            self.comm.balance += sent
            return self.comm.balance


@cython.final
cdef class Signature:
    """An `aa_signature`. `fields` are tuples of an `aa_field`'s members."""

    cdef aa_signature signature
    cdef tuple texts
    cdef aa_field *fields

    def __init__(self, keys, texts, fields=(), int64_t count=0, aa_handle type=0, aa_handle op=0):
        cdef int k, cells = 0
        self.texts = tuple([text.encode(errors="replace") for text in texts])
        self.fields = <aa_field *>PyMem_Calloc(len(fields) + 1, sizeof(aa_field))
        if self.fields == NULL:
            raise MemoryError
        for k, field in enumerate(fields):
            self.fields[k] = aa_field(field[0], field[1], field[2], field[3], field[4], field[5])
            cells += self.fields[k].count
        if cells > AA_MAX_CELLS:
            raise ValueError(f"an envelope holds {AA_MAX_CELLS} values, not {cells}")
        for k in range(4):
            self.signature.keys[k], self.signature.texts[k] = keys[k], <bytes>self.texts[k]
        self.signature.fields, self.signature.field_count = self.fields, len(fields)
        self.signature.count, self.signature.type, self.signature.op = count, type, op

    def __dealloc__(self):
        PyMem_Free(self.fields)


@cython.final
cdef class RequestSpec:
    """What a request does. `peer` and `tag` are the program's, and `on_wire` are MPI's.

    A request takes a place in `order`, if there is one. `endpoint` and `detail` are for errors.
    """

    cdef aa_request_spec spec
    cdef readonly Communicator comm
    cdef readonly Signature signature
    cdef readonly PostingOrder order
    cdef readonly object endpoint, detail
    cdef readonly int peer, tag
    #: True for a send, a collective or a halo's receive: if one were left out, the next would be
    #: matched in its stead. So its failure breaks the communicator.
    cdef readonly bint peer_depends_on_it
    cdef tuple pattern
    #: The same as one int, which is quicker to look up.
    cdef object key

    def __init__(
        self,
        int kind,
        Communicator comm=None,
        int peer=0,
        int tag=0,
        int64_t nbytes=0,
        *,
        PostingOrder order=None,
        endpoint=None,
        detail=None,
        bint peer_depends_on_it=False,
        on_wire=None,
        int source=0,
        bytes label=b"",
        int64_t item_bytes=1,
        Signature signature=None,
        Context gpu=None,
        bint on_side=False,
        bint is_checked=False,
        bint is_body=False,
        bint header_only=False,
        bint must_fill=False,
        bint in_background=False,
    ):
        cdef aa_request_spec *spec = &self.spec
        self.comm, self.signature, self.order = comm, signature, order
        self.endpoint, self.detail, self.peer, self.tag = endpoint, detail, peer, tag
        self.peer_depends_on_it = peer_depends_on_it
        self.pattern = peer, tag if order is not None and order.by_tag else 0
        self.key = key_of_pattern(self.pattern[0], self.pattern[1])
        spec.kind, spec.item_bytes = kind, max(1, item_bytes)
        spec.peer, spec.tag = on_wire or (peer, tag)
        spec.header.bytes, spec.header.source = nbytes, source
        spec.header.dest, spec.header.tag = peer, tag
        memcpy(spec.header.label, <char *>label, min(len(label), AA_LABEL_BYTES))
        spec.comm = NULL if comm is None else &comm.comm
        spec.signature = NULL if signature is None else &signature.signature
        spec.on_side, spec.is_checked, spec.is_body = on_side, is_checked, is_body
        spec.header_only, spec.must_fill, spec.in_background = header_only, must_fill, in_background
        if gpu is not None:
            spec.context = <void *><uintptr_t>gpu.context
            aa_mpi.push_context = driver.cuCtxPushCurrent
            aa_mpi.pop_context = driver.cuCtxPopCurrent

    @property
    def kind(self):
        return self.spec.kind


@cython.final
cdef class PostingOrder:
    """Keeps a rank's sends, receives or collectives in submission order, where that could matter.

    Without `by_tag`, all those of one peer are in order, as it may receive with `ANY_TAG`.
    """

    cdef readonly bint by_tag
    cdef int size
    #: For each pattern, the latest request that may not have had its turn; the oldest comes first.
    cdef public dict last
    cdef bint has_had_wildcards
    #: Requests fail at their turn.
    cdef aa_flag is_broken

    def __init__(self, int size, bint by_tag):
        self.size, self.by_tag, self.last = size, by_tag, {}

    def set_broken(self, bint is_broken):
        self.is_broken = is_broken

    cdef enter(self, Request request):
        cdef dict last = self.last
        cdef RequestSpec spec = request.spec
        self.has_had_wildcards |= self.by_tag and (spec.peer == AA_ANY or spec.tag == AA_ANY)
        if last and self.has_had_wildcards:
            request.follow(self.rivals(spec))
            last.pop(spec.key, None)
        elif last and (rival := last.get(spec.key)) is not None:
            request.follow([rival])
        last[spec.key], request.entered_in = request, last

    cdef list rivals(self, RequestSpec spec):
        """The requests that a new receive must follow."""
        cdef dict last = self.last
        cdef list found = []
        if spec.tag != AA_ANY and (spec.peer != AA_ANY or len(last) > self.size):
            for peer in range(AA_ANY, self.size) if spec.peer == AA_ANY else (spec.peer, AA_ANY):
                for tag in spec.tag, AA_ANY:
                    if (rival := last.get(key_of_pattern(peer, tag))) is not None:
                        found.append(rival)
            return found
        for rival in reversed(last.values()):
            if patterns_overlap((<Request>rival).spec.pattern, spec.pattern):
                found.append(rival)
            if (<Request>rival).spec.key == spec.key:  # it follows all older rivals already
                break
        return found


cdef inline int64_t key_of_pattern(int64_t peer, int64_t tag) noexcept:
    return (peer + 1) << 32 | (tag + 1)


cpdef bint patterns_overlap(tuple first, tuple second) except -1:
    """Whether one message could match both."""
    cdef int k, a, b
    for k in range(2):
        a, b = first[k], second[k]
        if a != b and a != AA_ANY and b != AA_ANY:
            return False
    return True


cdef class Request:
    """One message or collective of one run. It lives while the runtime may touch it."""

    cdef aa_request request
    cdef readonly RequestSpec spec
    #: The task that it is for, and why it was withdrawn.
    cdef public object owner, error
    cdef aa_link link
    cdef aa_link *more_links
    cdef dict entered_in
    cdef object callback, keep
    cdef bint is_held

    def __init__(self, RequestSpec spec not None, owner=None):
        self.request.reports = True
        self.set_up(spec, owner)

    cdef set_up(self, RequestSpec spec, owner):
        self.spec, self.owner, self.request.spec = spec, owner, &spec.spec
        if spec.order is not None:
            self.request.is_broken = &spec.order.is_broken
            self.hold()
            spec.order.enter(self)

    def __dealloc__(self):
        free(self.request.packet)
        PyMem_Free(self.more_links)

    cdef inline hold(self):
        if not self.is_held:
            self.is_held = True
            Py_INCREF(self)

    cdef follow(self, list rivals):
        cdef aa_link *links = &self.link
        cdef Request rival
        cdef Py_ssize_t k
        if len(rivals) > 1:
            links = self.more_links = <aa_link *>PyMem_Malloc(len(rivals) * sizeof(aa_link))
            if links == NULL:
                raise MemoryError
        if len(rivals) > 1 or (rivals and not (<Request>rivals[0]).request.has_passed):
            lock_mpi()
            for k, rival in enumerate(rivals):
                aa_follow(&self.request, links + k, &rival.request)
            aa_unlock_mpi_unchanged()

    cdef release(self):
        """Let go now, or when the runtime reports that it has done with it."""
        if not self.request.is_over:
            lock_mpi()
            self.request.reports = True
            is_over = self.request.is_over
            unlock_mpi()
            if not is_over:
                return
        # A request that was still posted when MPI was finalised is kept for good, since MPI may
        # yet use its buffers.
        if not self.is_held or self.request.is_reported or self.request.error == AA_FINALISED:
            return
        if self.entered_in is not None and self.entered_in.get(self.spec.key) is self:
            del self.entered_in[self.spec.key]
        if self.keep is not None:
            to_release.append(self.keep)
        self.is_held, self.keep, self.entered_in = False, None, None
        to_release.append(self)
        Py_DECREF(self)

    def start(self, callback, data=None, result=None, keep=None, aa_handle handle=0):
        """Post it in its turn. `callback` gets it when it has ended, or for a `TURN` when that has
        come; never before the graph's current change is complete."""
        self.request.data = NULL if data is None else <char *>pointer_of(data)
        self.request.result = NULL if result is None else <char *>pointer_of(result)
        self.request.handles[0] = handle
        self.callback, self.keep = callback, (data, result, keep)
        self.hold()
        if self.spec.spec.kind == AA_TURN:
            lock_mpi()
            aa_begin(&self.request)
            unlock_mpi()
            return
        with nogil:
            aa_lock_mpi()
            aa_begin(&self.request)
            aa_unlock_mpi(False)
        if self.request.state != AA_ENDED and not self.spec.spec.in_background:
            poll_eagerly()

    def end_turn(self):
        """For a `TURN`: let the later requests of its order go."""
        lock_mpi()
        if self.request.state != AA_ENDED:
            aa_end_request(&self.request, 0)
        unlock_mpi()

    def cancel(self):
        """Take it back if no peer can have noticed it, and say whether that worked."""
        cdef bint is_cancelled
        lock_mpi()
        if aa_is_unmatched(&self.request):
            with nogil:
                is_cancelled = aa_cancel(&self.request)
        else:
            is_cancelled = aa_cancel(&self.request)
        unlock_mpi()
        if is_cancelled:
            to_yield.append(self)
        return is_cancelled

    def abandon(self):
        """For a program's: its task has ended, and MPI may not have."""
        self.cancel()
        lock_mpi()
        self.request.is_abandoned = True
        if self.request.state != AA_ENDED:
            self.request.reports = True
        unlock_mpi()

    @property
    def has_begun(self):
        return self.request.state != AA_NOT_BEGUN

    @property
    def awaits_turn(self):
        """Whether it is ready, and earlier requests hold it back."""
        return self.request.state == AA_READY

    @property
    def has_ended(self):
        return self.request.state == AA_ENDED

    @property
    def is_unposted(self):
        return self.request.state < AA_POSTED

    @property
    def is_unmatched(self):
        return aa_is_unmatched(&self.request)

    def is_behind(self, Request earlier not None):
        """Whether it must follow `earlier`, and that is not ready."""
        if earlier.spec.order is not self.spec.order or earlier.request.state != AA_NOT_BEGUN:
            return False
        return patterns_overlap(self.spec.pattern, earlier.spec.pattern)

    @property
    def begun_at(self):
        return self.request.begun_at * 1e-9

    @property
    def failure(self):
        """A `RequestError` or 0, and MPI's own code."""
        return self.request.error, self.request.mpi_error

    @property
    def was_cancelled(self):
        return self.request.error == AA_CANCELLED

    @property
    def owner_references(self):
        return Py_REFCNT(<PyObject *>self.owner)

    @property
    def header(self):
        """Of the message that it has got: source, dest, tag, bytes, label, and the body's tag."""
        cdef aa_header *header = &self.request.received
        label = header.label[:AA_LABEL_BYTES].rstrip(b"\0")
        return header.source, header.dest, header.tag, header.bytes, label, header.body_tag

    @property
    def inline_body(self):
        cdef char *body = self.request.packet + sizeof(aa_header)
        return body[:self.request.received.bytes]

    @property
    def disagreement(self):
        """What two ranks that disagree have called."""
        cdef char *packet = self.request.packet
        return [(<bytes>(packet + k * AA_TEXT_BYTES)).decode(errors="replace") for k in range(2)]


cdef inline bint has_request_news() noexcept:
    return aa_has_light_jobs() or aa_has_reports() or PyList_GET_SIZE(to_yield)


cdef deliver_request_news():
    cdef Request request
    cdef aa_request *reported
    cdef list requests = []
    if aa_has_light_jobs():
        run_light_jobs()
    if not (to_yield or aa_has_reports()):
        return
    lock_mpi()
    for request in to_yield:
        aa_yield_turn(&request.request)
    reported = aa_take_reports()
    try:
        while reported != NULL:
            requests.append(<Request><PyObject *>(<char *>reported - REQUEST_OFFSET))
            reported.is_reported, reported = False, reported.next_report
    finally:
        unlock_mpi()
    del to_yield[:]
    interruption = None
    for request in requests:
        try:
            call_back(request)
        except BaseException as error:  # Ctrl-C; the other requests are reported only once
            interruption = error
    if interruption is not None:
        raise interruption


cdef call_back(Request request):
    cdef bint is_over = request.request.is_over
    cdef bint is_turn = request.spec.spec.kind == AA_TURN
    try:
        if request.request.state == AA_ENDED or is_turn:
            callback, request.callback = request.callback, None
            if callback is not None and not (is_turn and request.request.state == AA_ENDED):
                if not is_turn and not request.spec.spec.in_background:
                    note_news()
                callback(request)
    finally:
        if is_over:
            request.release()


cdef Request sample_request = Request.__new__(Request)
cdef Py_ssize_t REQUEST_OFFSET = (
    <char *>&sample_request.request - <char *><PyObject *>sample_request
)
