/* The inner loops that NumPy lacks, or has only with narrow vector instructions.
 *
 * A loop is named by its function and the types of its operands, as `tiles/inner_loops.py` asks
 * for it. Each is compiled three times: for any processor, for one with AVX2, and for one with
 * AVX-512. Those that call glibc's vector math have no plain version.
 */
#include "../../codegen/native/floats.h"
#include "tiles.h"

#if defined(__x86_64__) && !defined(_WIN32)
#define HAS_VERSIONS
#define WIDE __attribute__((target("avx2,fma")))
#define WIDEST __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma")))
EXPORTED int best_version(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") ? 2 : 1;
}
#else
#define WIDE
#define WIDEST
EXPORTED int best_version(void) { return 0; }
#endif

typedef bool b1;
typedef uint8_t u1;
typedef uint16_t u2, f2;
typedef uint32_t u4;
typedef uint64_t u8;
typedef int8_t i1;
typedef int16_t i2;
typedef int32_t i4;
typedef int64_t i8;
typedef float f4;
typedef double f8;

#define PARAMETERS char **operands, const intptr_t *count, const intptr_t *steps, void *data
#define LOOP(name, ...)                                                                           \
    EXPORTED void name##_plain(PARAMETERS) { const intptr_t n = *count; (void)data; __VA_ARGS__ } \
    WIDE void name##_wide(PARAMETERS) { const intptr_t n = *count; (void)data; __VA_ARGS__ }      \
    WIDEST void name##_widest(PARAMETERS) { const intptr_t n = *count; (void)data; __VA_ARGS__ }

#define EACH for (intptr_t i = 0; i < n; i++)

/* Three ways to reach element i of an operand. The compiler vectorizes the first two. */
#define ROW(type, operand) type *const row##operand = (type *)operands[operand]
#define FIXED(type, operand) const type fixed##operand = *(type *)operands[operand]
#define AT(type, operand) (*(type *)(operands[operand] + i * steps[operand]))
#define IS_ROW(type, operand) (steps[operand] == sizeof(type))

#define UNARY(name, In, Out, formula) LOOP(name,                                                  \
    ROW(In, 0); ROW(Out, 1); FIXED(In, 0);                                                        \
    if (IS_ROW(Out, 1) && IS_ROW(In, 0)) EACH row1[i] = formula(row0[i]);                         \
    else if (IS_ROW(Out, 1) && !steps[0]) EACH row1[i] = formula(fixed0);                         \
    else EACH AT(Out, 1) = formula(AT(In, 0));)

/* Copies and casts */

#define SAME(x) (x)
UNARY(copy_u1, u1, u1, SAME)
UNARY(copy_u2, u2, u2, SAME)
UNARY(copy_u4, u4, u4, SAME)
UNARY(copy_u8, u8, u8, SAME)
UNARY(from_f2, f2, f4, from_float16)
UNARY(to_f2, f4, f2, to_float16)
UNARY(from_u2, u2, f4, from_bfloat16)
UNARY(to_u2, f4, u2, to_bfloat16)

/* A bool is any byte but 0, so it is not read as C's, which may only be 0 or 1. */
#define VALUE(In, x) _Generic((In)0, b1: *(u1 *)&(x) != 0, default: (x))
#define CAST(In, Out) LOOP(cast_##In##_##Out,                                                     \
    ROW(In, 0); ROW(Out, 1);                                                                      \
    if (IS_ROW(In, 0) && IS_ROW(Out, 1)) EACH row1[i] = (Out)VALUE(In, row0[i]);                  \
    else EACH AT(Out, 1) = (Out)VALUE(In, AT(In, 0));)
#define CASTS(In) CAST(In, b1) CAST(In, u1) CAST(In, i1) CAST(In, i2) CAST(In, i4) CAST(In, i8) CAST(In, f4) CAST(In, f8)
CASTS(b1) CASTS(u1) CASTS(i1) CASTS(i2) CASTS(i4) CASTS(i8) CASTS(f4) CASTS(f8)

/* An array of positions has no memory: the address of an element is its value. */
LOOP(positions,
    const i8 first = (intptr_t)operands[0], step = steps[0];
    ROW(i8, 1);
    if (IS_ROW(i8, 1)) EACH row1[i] = first + i * step;
    else EACH AT(i8, 1) = first + i * step;)

/* Choices. They work on the bits, since a branch that cannot be predicted takes ten times as long. */

#define BLEND(T, condition, a, b) ((b) ^ (((a) ^ (b)) & -(T)((condition) != 0)))
#define SELECT(T) LOOP(select_##T,                                                                \
    ROW(u1, 0); ROW(T, 1); ROW(T, 2); ROW(T, 3); FIXED(u1, 0); FIXED(T, 1); FIXED(T, 2);          \
    const bool is_dense = IS_ROW(u1, 0) && IS_ROW(T, 3);                                          \
    const int chosen = fixed0 ? 1 : 2;                                                            \
    if (!steps[0]) copy_##T##_plain((char *[]){operands[chosen], operands[3]}, count, (intptr_t[]){steps[chosen], steps[3]}, NULL); \
    else if (is_dense && IS_ROW(T, 1) && IS_ROW(T, 2)) EACH row3[i] = BLEND(T, row0[i], row1[i], row2[i]); \
    else if (is_dense && IS_ROW(T, 1) && !steps[2]) EACH row3[i] = BLEND(T, row0[i], row1[i], fixed2); \
    else if (is_dense && !steps[1] && IS_ROW(T, 2)) EACH row3[i] = BLEND(T, row0[i], fixed1, row2[i]); \
    else if (is_dense && !steps[1] && !steps[2]) EACH row3[i] = BLEND(T, row0[i], fixed1, fixed2); \
    else EACH AT(T, 3) = BLEND(T, AT(u1, 0), AT(T, 1), AT(T, 2));)
SELECT(u1)
SELECT(u2)
SELECT(u4)
SELECT(u8)

/* NumPy vectorizes these between two rows, but not against a number, as in a ReLU. */
#define EXTREME(name, T, beats) LOOP(name##_##T,                                                  \
    const int row = steps[0] ? 0 : 1;                                                             \
    const T *const x = (T *)operands[row], limit = *(T *)operands[1 - row];                       \
    ROW(T, 2);                                                                                    \
    if (!steps[1 - row] && IS_ROW(T, row) && IS_ROW(T, 2) && limit == limit) EACH row2[i] = limit beats x[i] ? limit : x[i]; \
    else ((Loop *)data)(operands, count, steps, NULL);)
EXTREME(maximum, f4, >)
EXTREME(maximum, f8, >)
EXTREME(minimum, f4, <)
EXTREME(minimum, f8, <)

/* Arithmetic */

/* NumPy's own stop at AVX2, and test for overlaps on each call. `data` is NumPy's, for the rest.
 * That includes rows where each wide vector would lie across two lines of the cache. */
#define IS_ALIGNED(T, operand) (IS_ROW(T, operand) && (uintptr_t)operands[operand] % 64 == 0)
#define BINARY(name, T, sign) LOOP(name##_##T,                                                    \
    ROW(T, 0); ROW(T, 1); ROW(T, 2); FIXED(T, 0); FIXED(T, 1);                                    \
    const bool left = IS_ALIGNED(T, 0), right = IS_ALIGNED(T, 1), out = IS_ALIGNED(T, 2);         \
    if (out && left && right) EACH row2[i] = row0[i] sign row1[i];                                \
    else if (out && left && !steps[1]) EACH row2[i] = row0[i] sign fixed1;                        \
    else if (out && !steps[0] && right) EACH row2[i] = fixed0 sign row1[i];                       \
    else ((Loop *)data)(operands, count, steps, NULL);)
#define BINARIES(T) BINARY(add, T, +) BINARY(subtract, T, -) BINARY(multiply, T, *)
BINARIES(f4)
BINARIES(f8)

UNARY(negate_u1, u1, u1, -)
UNARY(negate_u2, u2, u2, -)
UNARY(negate_u4, u4, u4, -)
UNARY(negate_u8, u8, u8, -)
UNARY(negate_f4, f4, f4, -)
UNARY(negate_f8, f8, f8, -)
UNARY(exp_f4, f4, f4, inline_expf)
UNARY(tanh_f4, f4, f4, inline_tanhf)

#define QUOTIENT(T) LOOP(quotient_##T, EACH AT(T, 2) = AT(T, 0) / AT(T, 1);)
QUOTIENT(u1)
QUOTIENT(i1)
QUOTIENT(i2)
QUOTIENT(i4)
QUOTIENT(i8)

/* Add float32 terms to float64 totals. A short stretch of a row is exact enough in float32. */
#define LANES 32
#define STRETCH (32 * LANES)
LOOP(add_f8_f4,
    ROW(f4, 1); ROW(f8, 2);
    intptr_t done = 0;
    while (!steps[2] && IS_ROW(f4, 1) && n - done >= LANES) {
        f4 lanes[LANES] = {0};
        for (const intptr_t end = done + STRETCH; done < end && n - done >= LANES; done += LANES) {
            for (int lane = 0; lane < LANES; lane++) lanes[lane] += row1[done + lane];
        }
        f8 totals[4] = {0};
        for (int lane = 0; lane < LANES; lane += 4) {
            for (int each = 0; each < 4; each++) totals[each] += lanes[lane + each];
        }
        *row2 += (totals[0] + totals[2]) + (totals[1] + totals[3]);
    }
    if (!steps[2]) {
        f8 total = *row2;
        for (intptr_t i = done; i < n; i++) total += AT(f4, 1);
        *row2 = total;
    }
    else if (IS_ROW(f4, 1) && IS_ROW(f8, 2)) EACH row2[i] += row1[i];
    else EACH AT(f8, 2) += AT(f4, 1);)

/* Functions of the C library: those that NumPy lacks, and the vector ones, which `data` points to */

UNARY(scalar_erf_f4, f4, f4, erff)
UNARY(scalar_erf_f8, f8, f8, erf)
UNARY(scalar_erfc_f4, f4, f4, erfcf)
UNARY(scalar_erfc_f8, f8, f8, erfc)

#ifdef HAS_VERSIONS
/* Where a row has gaps or ends, the lanes are filled one by one, with the last element to spare. */
#define VECTOR_MATH(name, T, arity, call, target, bytes) target void name(PARAMETERS) {           \
    typedef T Vector __attribute__((vector_size(bytes), aligned(sizeof(T))));                     \
    const intptr_t n = *count, width = sizeof(Vector) / sizeof(T), last = arity - 1;              \
    Vector x = {0}, y __attribute__((unused)) = {0};                                              \
    ROW(T, 0); ROW(T, arity);                                                                     \
    intptr_t done = 0;                                                                            \
    if (IS_ROW(T, 0) && IS_ROW(T, arity) && (IS_ROW(T, last) || !steps[last])) {                  \
        for (int lane = 0; lane < width; lane++) y[lane] = *(T *)operands[last];                  \
        for (; done + width <= n; done += width) {                                                \
            x = *(Vector *)(row0 + done);                                                         \
            if (last && steps[last]) y = *(Vector *)((T *)operands[last] + done);                 \
            *(Vector *)(row##arity + done) = call;                                                \
        }                                                                                         \
    }                                                                                             \
    for (; done < n; done += width) {                                                             \
        for (intptr_t lane = 0, i = done; lane < width; lane++, i += i + 1 < n) {                 \
            x[lane] = AT(T, 0), y[lane] = AT(T, last);                                            \
        }                                                                                         \
        const Vector result = call;                                                               \
        for (intptr_t i = done; i < n && i < done + width; i++) AT(T, arity) = result[i - done];  \
    }                                                                                             \
}

/* `wave` is for sin and cos. */
#define VECTOR_LOOPS(T, version, ...)                                                             \
    VECTOR_MATH(unary_##T##version, T, 1, ((Vector (*)(Vector))data)(x), __VA_ARGS__)             \
    VECTOR_MATH(binary_##T##version, T, 2, ((Vector (*)(Vector, Vector))data)(x, y), __VA_ARGS__) \
    WIDE void wave_##T##version(PARAMETERS) {                                                     \
        const intptr_t n = *count;                                                                \
        ROW(T, 1);                                                                                \
        unary_##T##version(operands, count, steps, data);                                         \
        if (IS_ROW(T, 1)) EACH row1[i] = within_one_##T(row1[i]);                                 \
        else EACH AT(T, 1) = within_one_##T(AT(T, 1));                                            \
    }
VECTOR_LOOPS(f4, _wide, WIDE, 32)
VECTOR_LOOPS(f8, _wide, WIDE, 32)
VECTOR_LOOPS(f4, _widest, WIDEST, 64)
VECTOR_LOOPS(f8, _widest, WIDEST, 64)
#endif
