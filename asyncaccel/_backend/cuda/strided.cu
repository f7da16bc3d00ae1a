// Copies, fills, packs, unpacks and accumulates into any strided view. strided.py fills in the argument.

struct Axis {
    long long length, dst_stride, src_stride;
};

struct Plan {
    char *dst;
    const char *src;                       // null: fill with `pattern`
    const long long *dst_rows, *src_rows;  // optional: where along the first axis each row is
    long long count;                       // of items
    long long words_per_item, word_bytes, dst_offset;
    long long op, type;                    // as in numbers.py; a negative op only moves
    long long ndim;
    Axis axes[MAX_AXES];
    unsigned char pattern[PATTERN_BYTES];
};

enum Op { SUM, PROD, MIN, MAX };
enum Type { B1, I1, I2, I4, I8, U1, U2, U4, U8, F4, F8 };

// The same bits as runtime/numbers.c gives: a NaN wins, and -0 is less than 0.
template <typename Number>
__device__ Number combine_reals(long long op, Number a, Number b) {
    if (op == SUM) return a + b;
    if (op == PROD) return a * b;
    if (a != a || b != b) return a != a ? a : b;
    return (a < b || (a == b && 1 / a < 0)) == (op == MIN) ? a : b;
}

// Sums and products are unsigned, so that they wrap.
template <typename Word>
__device__ Word combine_ints(long long op, long long type, Word a, Word b) {
    unsigned long long x = a, y = b, sign = type < U1 ? 1ULL << (8 * sizeof(Word) - 1) : 0;
    if (type == B1) return op == SUM || op == MAX ? a || b : a && b;
    if (op == SUM) return x + y;
    if (op == PROD) return x * y;
    return ((x ^ sign) < (y ^ sign)) == (op == MIN) ? a : b;
}

template <typename Word>
__device__ void accumulate(const Plan &plan, char *dst, const char *src) {
    if (plan.type == F4) *(float *)dst = combine_reals(plan.op, *(float *)dst, *(const float *)src);
    else if (plan.type == F8) *(double *)dst = combine_reals(plan.op, *(double *)dst, *(const double *)src);
    else *(Word *)dst = combine_ints(plan.op, plan.type, *(Word *)dst, *(const Word *)src);
}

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
        if (plan.op >= 0) accumulate<Word>(plan, plan.dst + to, plan.src + from);
        else *(Word *)(plan.dst + to) = plan.src ? *(const Word *)(plan.src + from) : *(const Word *)(plan.pattern + from);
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
