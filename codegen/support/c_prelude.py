"""`prelude.h`, which every generated C file includes."""

from pathlib import Path

PRELUDE = Path(__file__).with_name("floats.h").read_text(encoding="utf-8")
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

// glibc has vector versions of these functions, but admits it only under -ffast-math.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((simd("notinbranch"), const))
#define UNARY(name) VECTORIZED double name(double); VECTORIZED float name##f(float);
#define BINARY(name) VECTORIZED double name(double, double); VECTORIZED float name##f(float, float);
#if __GLIBC_PREREQ(2, 22)
UNARY(exp) UNARY(log) UNARY(sin) UNARY(cos) BINARY(pow)
#endif
#if __GLIBC_PREREQ(2, 35)
UNARY(exp2) UNARY(expm1) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(erf) UNARY(erfc)
UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) BINARY(atan2) BINARY(hypot)
UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(asinh) UNARY(acosh) UNARY(atanh)
#endif
#endif

#define expf inline_expf
#define tanhf inline_tanhf
"""
