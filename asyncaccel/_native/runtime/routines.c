/* The routines that need no compiler at run time. */
#include <string.h>

#include "requests.h"

typedef struct {
    int64_t item_bytes, op, type, ndim; /* `op` and `type` are for aa_accumulate */
    struct {
        int64_t length, dst_stride, src_stride; /* the first axis needs no length, so one layout serves blocks of any size */
    } axes[];
} copy_layout;

typedef struct {
    char *dst;
    const char *src;                    /* null: fill with `item` */
    const int64_t *dst_rows, *src_rows; /* optional: where along the first axis each row is */
    const copy_layout *layout;
    char item[];
} copy_words;

/* With a constant `size` the compiler makes each memcpy one move, and vectorises the fill. */
static inline void copy_items(char *dst, int64_t dst_stride, const char *src, int64_t src_stride, int64_t count, size_t size) {
    char item[16];
    if (src_stride == 0 && dst_stride == (int64_t)size && size <= sizeof item) {
        memcpy(item, src, size);
        for (int64_t k = 0; k < count; k++) memcpy(dst + k * (int64_t)size, item, size);
    } else {
        for (int64_t k = 0; k < count; k++) memcpy(dst + k * dst_stride, src + k * src_stride, size);
    }
}

static void copy_line(char *dst, int64_t dst_stride, const char *src, int64_t src_stride, int64_t count, int64_t size) {
    if (dst_stride == size && src_stride == size) {
        memcpy(dst, src, (size_t)(count * size));
        return;
    }
    switch (size) {
    case 1: copy_items(dst, dst_stride, src, src_stride, count, 1); break;
    case 2: copy_items(dst, dst_stride, src, src_stride, count, 2); break;
    case 4: copy_items(dst, dst_stride, src, src_stride, count, 4); break;
    case 8: copy_items(dst, dst_stride, src, src_stride, count, 8); break;
    case 16: copy_items(dst, dst_stride, src, src_stride, count, 16); break;
    default: copy_items(dst, dst_stride, src, src_stride, count, (size_t)size);
    }
}

/* A complex item is two of its type. */
static void accumulate_line(char *dst, int64_t dst_stride, const char *src, int64_t src_stride, int64_t count, const copy_layout *layout) {
    int op = (int)layout->op, type = (int)layout->type, size = aa_size_of(type);
    for (int64_t k = 0; k < count; k++, dst += dst_stride, src += src_stride)
        for (int at = 0; at < layout->item_bytes; at += size)
            aa_store(type, dst + at, aa_combine(op, type, aa_load(type, dst + at), aa_load(type, src + at)));
}

/* Moves items `begin` to `end` between strided views that do not overlap. A fill has source strides of 0. */
static inline int64_t move_items(const copy_words *copy, int64_t begin, int64_t end, bool accumulates) {
    const copy_layout *layout = copy->layout;
    int64_t last = layout->ndim - 1;
    bool line_is_indexed = last == 0 && (copy->dst_rows || copy->src_rows);
    while (begin < end) {
        char *dst = copy->dst;
        const char *src = copy->src ? copy->src : copy->item;
        int64_t rest = begin, count = 1;
        for (int64_t axis = last; axis > 0; axis--) {
            int64_t at = rest % layout->axes[axis].length;
            rest /= layout->axes[axis].length;
            dst += at * layout->axes[axis].dst_stride;
            src += at * layout->axes[axis].src_stride;
            if (axis == last) count = layout->axes[axis].length - at;
        }
        dst += (copy->dst_rows ? copy->dst_rows[rest] : rest) * layout->axes[0].dst_stride;
        src += (copy->src_rows ? copy->src_rows[rest] : rest) * layout->axes[0].src_stride;
        if (count > end - begin || (last == 0 && !line_is_indexed)) count = end - begin;
        if (accumulates) accumulate_line(dst, layout->axes[last].dst_stride, src, layout->axes[last].src_stride, count, layout);
        else copy_line(dst, layout->axes[last].dst_stride, src, layout->axes[last].src_stride, count, layout->item_bytes);
        begin += count;
    }
    return 0;
}

/* Single listed numbers, as in most halos: the general loop takes several times as long for each. */
static void copy_listed_words(const copy_words *copy, int64_t begin, int64_t end) {
    const int64_t *dst_rows = copy->dst_rows, *src_rows = copy->src_rows;
    int64_t dst_stride = copy->layout->axes[0].dst_stride, src_stride = copy->layout->axes[0].src_stride;
    char *dst = copy->dst;
    const char *src = copy->src;
    for (int64_t k = begin; k < end; k++)
        memcpy(dst + (dst_rows ? dst_rows[k] : k) * dst_stride, src + (src_rows ? src_rows[k] : k) * src_stride, 8);
}

int64_t aa_copy(const void *words, int64_t begin, int64_t end, void *partial) {
    (void)partial;
    const copy_words *copy = words;
    bool is_listed = copy->layout->ndim == 1 && (copy->dst_rows || copy->src_rows);
    if (is_listed && copy->layout->item_bytes == 8) return copy_listed_words(copy, begin, end), 0;
    return move_items(copy, begin, end, false);
}

int64_t aa_accumulate(const void *words, int64_t begin, int64_t end, void *partial) {
    (void)partial;
    return move_items(words, begin, end, true);
}

/* Waits for something outside the process, such as an event: polls briefly, as sleeping is slow to wake from. */
int64_t aa_await_handle(const void *words, int64_t begin, int64_t end, void *partial) {
    (void)begin, (void)end, (void)partial;
    const aa_await_words *await = words;
    int64_t status = await->not_ready;
    for (int64_t began = aa_now(); status == await->not_ready && aa_spin_again(began, AA_SPIN_NS);) status = await->query(await->handle);
    if (status == await->not_ready) status = await->wait(await->handle);
    return !status && await->failure && *await->failure ? AA_KERNEL_FAILED : status;
}
