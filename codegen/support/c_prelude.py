"""`prelude.h`, which every generated C file includes."""

PRELUDE = r"""
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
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

typedef union { float number; uint32_t bits; } Float;
static inline uint32_t bits_of(float x) { return (Float){.number = x}.bits; }
static inline float float_of(uint32_t bits) { return (Float){.bits = bits}.number; }

// glibc's vector exp gives up on very negative numbers, of which a masked softmax has many, and
// takes seven times as long. So it gets 0 for those, and its result for them is cleared.
static inline float masked_expf(float x) {
    const uint32_t keep = -(uint32_t)!(x < -104.0f);
    return float_of(bits_of(expf(float_of(bits_of(x) & keep))) & keep);
}
#define expf masked_expf

// A bfloat16 is the upper half of a float. Conversions round to the nearest, and ties to even.
static inline float from_bfloat16(uint16_t x) { return float_of((uint32_t)x << 16); }

static inline uint16_t to_bfloat16(float x) {
    const uint32_t rounded = bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1);
    return (x != x ? 0x7fc00000 : rounded) >> 16;
}

// A float16 has 5 bits of exponent, biased by 15, where a float has 8, biased by 127.
static inline float from_float16(uint16_t x) {
    const uint32_t sign = (uint32_t)(x & 0x8000) << 16, rest = x & 0x7fff;
    const uint32_t normal = (rest << 13) + ((rest >= 0x7c00 ? 255 - 31 : 127 - 15) << 23);
    const uint32_t subnormal = bits_of((float)(int32_t)rest * 0x1p-24f);
    return float_of(sign | (rest < 0x400 ? subnormal : normal));
}

static inline uint16_t to_float16(float x) {
    const uint32_t rest = bits_of(x) & 0x7fffffff;
    const uint32_t normal = (rest - ((127 - 15) << 23) + 0xfff + (rest >> 13 & 1)) >> 13;
    // Next to 0.5, floats are 2^-24 apart, as are subnormal float16s: the addition rounds.
    const uint32_t subnormal = bits_of(fabsf(x) + 0.5f) - bits_of(0.5f);
    const uint32_t finite = fabsf(x) < 0x1p-14f ? subnormal : normal;
    const uint32_t result = x != x ? 0x7e00 : fabsf(x) >= 65520.0f ? 0x7c00 : finite;
    return (bits_of(x) >> 16 & 0x8000) | result;
}
"""
