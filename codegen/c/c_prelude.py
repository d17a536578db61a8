"""The C that we do not generate: above all `prelude.h`, which every generated file includes."""

import re
from pathlib import Path

PRELUDE = (Path(__file__).parents[1] / "native" / "floats.h").read_text(encoding="utf-8")
PRELUDE += r"""
#include <stdbool.h>
#include <stdlib.h>

// A user's program may well ask whether an unsigned number is negative, or x equals x.
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wtautological-compare"

// Unlike fmax and fmin, these give NaN if either operand is NaN.
#define MAXIMUM(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define MINIMUM(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define ABS(a) _Generic((a), float: fabsf, double: fabs, default: llabs)(a)

#define NUMBERS float, double, uint8_t, int8_t, int16_t, int32_t, int64_t
#pragma omp declare reduction(maximum: NUMBERS: omp_out = MAXIMUM(omp_out, omp_in)) \
    initializer(omp_priv = omp_orig)
#pragma omp declare reduction(minimum: NUMBERS: omp_out = MINIMUM(omp_out, omp_in)) \
    initializer(omp_priv = omp_orig)

// glibc has vector versions of the math functions, but admits it only under -ffast-math. Each width
// rounds in its own way, and a compiler mixes them. So the narrow ones, down to the scalar, are
// defined here by the widest: equal numbers get equal results in every loop, and at its end.
// `v` is "v" or "vv", for one operand or two, as in glibc's names.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#if defined(__AVX512F__)
#define WIDEST 64, "eN16", "eN8"
#define NARROW(F, ...) F(16, "bN4", "bN2", __VA_ARGS__) F(32, "dN8", "dN4", __VA_ARGS__)
#elif defined(__AVX2__)
#define WIDEST 32, "dN8", "dN4"
#define NARROW(F, ...) F(16, "bN4", "bN2", __VA_ARGS__)
#else  // The version for AVX is that for SSE, twice.
#define WIDEST 16, "bN4", "bN2"
#define NARROW(F, ...)
#endif

#define CALL(F, ...) F(__VA_ARGS__)
#define OPERANDS_v(x, y) x
#define OPERANDS_vv(x, y) x, y
#define SYMBOL_float(floats, doubles, v, name) "_ZGV" floats #v "_" #name
#define SYMBOL_double(floats, doubles, v, name) "_ZGV" doubles #v "_" #name

#define DECLARE_WIDEST(bytes, floats, doubles, T, v, name)                                    \
    typedef T name##_wide __attribute__((vector_size(bytes)));                                \
    name##_wide name##_of_wide(OPERANDS_##v(name##_wide, name##_wide))                        \
        __asm__(SYMBOL_##T(floats, doubles, v, name));
#define DEFINE(function, symbol, Part, v, name)                                               \
    static Part function(OPERANDS_##v(Part, Part)) __asm__(symbol) __attribute__((used));     \
    static Part function(OPERANDS_##v(Part x, Part y)) {                                      \
        enum { COUNT = sizeof(name##_wide) / sizeof(Part) };                                  \
        union { name##_wide all; Part parts[COUNT]; } OPERANDS_##v(a, b);                     \
        for (int i = 0; i < COUNT; i++) OPERANDS_##v(a.parts[i] = x, b.parts[i] = y);         \
        a.all = name##_of_wide(OPERANDS_##v(a.all, b.all));                                   \
        return a.parts[0];                                                                    \
    }
#define DEFINE_VECTOR(bytes, floats, doubles, T, v, name)                                     \
    typedef T name##_##bytes __attribute__((vector_size(bytes)));                             \
    DEFINE(name##_of_##bytes, SYMBOL_##T(floats, doubles, v, name), name##_##bytes, v, name)

#define VECTORIZED_SINCE_2_22(T, v, name)                                                     \
    __attribute__((simd("notinbranch"), const)) T name(OPERANDS_##v(T, T));                   \
    CALL(DECLARE_WIDEST, WIDEST, T, v, name)                                                  \
    NARROW(DEFINE_VECTOR, T, v, name)                                                         \
    DEFINE(name##_of_one, #name, T, v, name)
#if __GLIBC_PREREQ(2, 35)
#define VECTORIZED_SINCE_2_35 VECTORIZED_SINCE_2_22
#endif
#else
#define VECTORIZED_SINCE_2_22(T, v, name)
#endif
#ifndef VECTORIZED_SINCE_2_35
#define VECTORIZED_SINCE_2_35(T, v, name)
#endif

#define expf inline_expf
#define tanhf inline_tanhf
"""

FLOAT_ERRORS = """
#include <fenv.h>

// Clear the flags of all threads, and return those that were set, in NumPy's numbering.
static int take_errors_of_thread(void) {
    const int raised = fetestexcept(FE_DIVBYZERO | FE_OVERFLOW | FE_INVALID);
    if (raised) feclearexcept(FE_ALL_EXCEPT);
    return !!(raised & FE_DIVBYZERO) + 2 * !!(raised & FE_OVERFLOW) + 8 * !!(raised & FE_INVALID);
}

int take_float_errors(int threads) {
    if (threads == 1) return take_errors_of_thread();
    int errors = 0;
#pragma omp parallel num_threads(threads) reduction(|: errors)
    errors |= take_errors_of_thread();
    return errors;
}
"""
"""A library of its own, since it would add a third to the time of each small build."""

_SINCE_GLIBC_22 = ("exp", "log", "sin", "cos", "pow")
_SINCE_GLIBC_35 = (
    "exp2 expm1 log2 log1p erf erfc hypot tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
).split()
"""Not `log10`, which misses powers of ten, so that `floor(log10(x))` would miscount digits."""
_BINARY = ("pow", "atan2", "hypot")
_INLINE = ("expf", "tanhf")
_BOUNDED = dict.fromkeys(("sinf", "cosf"), "within_one_f4")
_BOUNDED |= dict.fromkeys(("sin", "cos"), "within_one_f8")


def header_for(source: str) -> str:
    """The lines that come before some kernels. Each function named here takes time to compile."""
    lines = ['#include "prelude.h"']
    called = set(re.findall(r"\w+(?=\()", source)).difference(_INLINE)
    for name in sorted([*_SINCE_GLIBC_22, *_SINCE_GLIBC_35]):
        version, operands = 22 if name in _SINCE_GLIBC_22 else 35, "vv" if name in _BINARY else "v"
        for kind, function in (("float", f"{name}f"), ("double", name)):
            if function in called:
                lines.append(f"VECTORIZED_SINCE_2_{version}({kind}, {operands}, {function})")
    lines += [
        f"#define {name}(x) {_BOUNDED[name]}({name}(x))" for name in _BOUNDED if name in called
    ]
    return "\n".join(lines)
