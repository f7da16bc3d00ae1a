/* Rounding a float's sum or product through a double gives the same bits as computing it in single precision. */
#include <math.h>
#include <string.h>

#include "requests.h"

/* For each type: its C type, and the member of a cell that holds it. */
#define FOR_EACH_TYPE(X)                                                                                                    \
    X(AA_I1, int8_t, signed_) X(AA_I2, int16_t, signed_) X(AA_I4, int32_t, signed_) X(AA_I8, int64_t, signed_)              \
    X(AA_U1, uint8_t, unsigned_) X(AA_U2, uint16_t, unsigned_) X(AA_U4, uint32_t, unsigned_) X(AA_U8, uint64_t, unsigned_) \
    X(AA_F4, float, real) X(AA_F8, double, real)

int aa_size_of(int type) {
#define SIZE(code, c_type, member) case code: return sizeof(c_type);
    switch (type) { FOR_EACH_TYPE(SIZE) }
    return 1;
}

aa_cell aa_load(int type, const char *at) {
#define LOAD(code, c_type, member) case code: { c_type value; memcpy(&value, at, sizeof value); return (aa_cell){.member = value}; }
    switch (type) { FOR_EACH_TYPE(LOAD) }
    return (aa_cell){.signed_ = *at != 0};
}

void aa_store(int type, char *at, aa_cell cell) {
#define STORE(code, c_type, member) case code: { c_type value = (c_type)cell.member; memcpy(at, &value, sizeof value); return; }
    switch (type) { FOR_EACH_TYPE(STORE) }
    *at = cell.signed_ != 0;
}

/* The result must not depend on which comes first. So a NaN wins, and -0 is less than 0. */
static bool is_less(int type, aa_cell a, aa_cell b) {
    if (type >= AA_F4) return a.real < b.real || (a.real == b.real && signbit(a.real));
    return type >= AA_U1 ? a.unsigned_ < b.unsigned_ : a.signed_ < b.signed_;
}

aa_cell aa_combine(int op, int type, aa_cell a, aa_cell b) {
    bool is_real = type >= AA_F4;
    if (op == AA_SUM) return is_real ? (aa_cell){.real = a.real + b.real} : (aa_cell){.unsigned_ = a.unsigned_ + b.unsigned_};
    if (op == AA_PROD) return is_real ? (aa_cell){.real = a.real * b.real} : (aa_cell){.unsigned_ = a.unsigned_ * b.unsigned_};
    if (is_real && (isnan(a.real) || isnan(b.real))) return isnan(a.real) ? a : b;
    return is_less(type, a, b) == (op == AA_MIN) ? a : b;
}
