# Launching an `@aa.kernel` on a GPU: which of its two entries, and with what grid.

#: The steps of a proof that subscripts are in range; `_kernel/codegen/proofs.py` writes them.
#: Each has two operands: a number for the first two kinds, and otherwise earlier steps.
cpdef enum ProofStep:
    CONSTANT
    INPUT
    ADD
    SUBTRACT
    MULTIPLY
    SHIFT_RIGHT
    LEAST
    GREATEST
    REQUIRE_LESS

cpdef enum:
    MAX_PROOF_STEPS = 2048

cdef extern from * nogil:
    bint __builtin_add_overflow(int64_t, int64_t, int64_t *)
    bint __builtin_sub_overflow(int64_t, int64_t, int64_t *)
    bint __builtin_mul_overflow(int64_t, int64_t, int64_t *)


cdef bint holds(cnp.ndarray proof, const int64_t *inputs) noexcept:
    cdef int64_t[MAX_PROOF_STEPS] results
    cdef const int64_t *step
    cdef int64_t a, b
    cdef bint fails = False
    cdef Py_ssize_t k
    for k in range(proof.shape[0]):
        step = <int64_t *>proof.data + 3 * k
        if step[0] == CONSTANT or step[0] == INPUT:
            results[k] = step[1] if step[0] == CONSTANT else inputs[step[1]]
            continue
        a, b = results[step[1]], results[step[2]]
        if step[0] == ADD:
            fails |= __builtin_add_overflow(a, b, results + k)
        elif step[0] == SUBTRACT:
            fails |= __builtin_sub_overflow(a, b, results + k)
        elif step[0] == MULTIPLY:
            fails |= __builtin_mul_overflow(a, b, results + k)
        elif step[0] == SHIFT_RIGHT:
            results[k] = a >> b
        elif step[0] == REQUIRE_LESS:
            fails |= a >= b
        else:
            results[k] = min(a, b) if step[0] == LEAST else max(a, b)
    return not fails


cdef enum:
    WARP = 32
    MAX_THREADS_ALONG_Z = 64
    MAX_BLOCKS_ALONG_Y_OR_Z = 65535


@cython.final
cdef class LoopCommand(KernelCommand):
    """Launches the entry `proved` if the `proof` holds for the call's words, and else `checked`.

    A reduction gives its number of `blocks`. Otherwise the grid covers a `count` of listed indices,
    or a box whose sizes are at `size_words`. Then a thread of `proved` takes only one index, so a
    `grain`, or a box too large for a grid, needs `checked` too.
    """

    cdef Handle proved
    cdef cnp.ndarray proof, size_words
    cdef bint proved_can_fail
    cdef int64_t count, grain

    def __init__(
        self,
        uintptr_t checked,
        uintptr_t proved,
        proof,
        bint proved_can_fail,
        unsigned threads,
        bytes parameters not None,
        moves,
        *,
        unsigned blocks=0,
        int64_t count=0,
        size_words=(),
        int64_t grain=1,
        owner=None,
    ):
        KernelCommand.__init__(
            self, checked, (blocks, 1, 1), (threads, 1, 1), parameters, moves, owner=owner
        )
        if len(proof) > MAX_PROOF_STEPS:
            raise ValueError(f"a proof may have {MAX_PROOF_STEPS} steps, not {len(proof)}")
        self.proved, self.proof = <Handle>proved, np.array(proof, np.int64).reshape(-1, 3)
        self.proved_can_fail, self.count, self.grain = proved_can_fail, count, grain
        self.size_words = np.array(size_words, np.int64)

    cdef bint can_fail(self, const int64_t *words) noexcept:
        return self.proved_can_fail or not holds(self.proof, words + 1)

    cdef enqueue(self, const int64_t *words, Handle stream):
        cdef unsigned[3] blocks, threads
        cdef Handle entry = self.choose(words, blocks, threads)
        if entry != NULL:
            self.launch(entry, blocks, threads, words, stream)

    cdef Handle choose(self, const int64_t *words, unsigned *blocks, unsigned *threads) noexcept:
        """Fills in the grid, and gives the entry; or NULL if there is nothing to run."""
        cdef bint fits = True
        if self.blocks[0]:
            memcpy(blocks, self.blocks, sizeof(self.blocks))
            memcpy(threads, self.threads, sizeof(self.threads))
        elif not words[0]:
            return NULL
        else:
            fits = self.cover(words, blocks, threads)
        if fits and self.proved != NULL and holds(self.proof, words + 1):
            return self.proved
        return self.function

    cdef bint cover(self, const int64_t *words, unsigned *blocks, unsigned *threads) noexcept:
        """Says whether each index got a thread. The last axis is x, and z has all before y."""
        cdef int64_t[3] sizes = [self.count or 1, 1, 1]
        cdef int64_t room = self.threads[0], needed, most
        cdef Py_ssize_t k, axes = self.size_words.shape[0]
        for k in range(axes):
            sizes[min(axes - 1 - k, 2)] *= words[(<int64_t *>self.size_words.data)[k]]
        sizes[0] = (sizes[0] - 1) // self.grain + 1
        # A warp lies along a row, for coalesced loads. Other rows go on top before it gets longer,
        # so that the neighbours of a stencil are in the block's own cache.
        threads[0] = min(sizes[0], room, WARP)
        threads[1] = min(sizes[1], room // threads[0])
        threads[2] = min(sizes[2], room // (threads[0] * threads[1]), MAX_THREADS_ALONG_Z)
        room //= threads[1] * threads[2]
        threads[0] = min(sizes[0], room if room < WARP or axes < 2 else room // WARP * WARP)
        cdef bint fits = self.grain == 1
        for k in range(3):
            needed = (sizes[k] - 1) // threads[k] + 1
            # `proved` counts its threads along each axis in 31 bits.
            most = MAX_BLOCKS_ALONG_Y_OR_Z if k else INT32_MAX // threads[0]
            blocks[k], fits = min(needed, most), fits and needed <= most
        return fits
