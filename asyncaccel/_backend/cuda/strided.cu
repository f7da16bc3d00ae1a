// Copies, fills, packs and unpacks any strided view. strided.py fills in the argument.

struct Axis {
    long long length, dst_stride, src_stride;
};

struct Plan {
    char *dst;
    const char *src;                       // null: fill with `pattern`
    const long long *dst_rows, *src_rows;  // optional: where along the first axis each row is
    long long count;                       // of items
    long long words_per_item, word_bytes, dst_offset, ndim;
    Axis axes[MAX_AXES];
    unsigned char pattern[PATTERN_BYTES];
};

template <typename Word, typename Index>
__device__ void move_words(const Plan &plan) {
    for (long long k = blockIdx.x * (long long)blockDim.x + threadIdx.x; k < plan.count * plan.words_per_item;
         k += gridDim.x * (long long)blockDim.x) {
        long long to = plan.dst_offset, from = 0;
        Index rest = k;
        for (int axis = plan.ndim - 1; axis > 0; axis--) {
            Index length = plan.axes[axis].length, at = rest % length;
            rest /= length;
            to += at * plan.axes[axis].dst_stride;
            from += at * plan.axes[axis].src_stride;
        }
        to += (plan.dst_rows ? plan.dst_rows[rest] : (long long)rest) * plan.axes[0].dst_stride;
        from += (plan.src_rows ? plan.src_rows[rest] : (long long)rest) * plan.axes[0].src_stride;
        *(Word *)(plan.dst + to) = plan.src ? *(const Word *)(plan.src + from) : *(const Word *)(plan.pattern + from);
    }
}

template <typename Word>
__device__ void move(const Plan &plan) {
    // Dividing 64-bit integers is several times slower.
    if (plan.count * plan.words_per_item <= 0xffffffffLL) move_words<Word, unsigned>(plan);
    else move_words<Word, long long>(plan);
}

extern "C" __global__ void asyncaccel_strided(const Plan plan) {
    switch (plan.word_bytes) {
    case 8: move<unsigned long long>(plan); break;
    case 4: move<unsigned>(plan); break;
    case 2: move<unsigned short>(plan); break;
    default: move<unsigned char>(plan);
    }
}
