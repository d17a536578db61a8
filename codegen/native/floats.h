// Work on the bits of floats, without branches, so that the compiler can vectorize it. Generated C
// and the tile runner both include this.
#include <math.h>
#include <stdint.h>

typedef union { float number; uint32_t bits; } Float;
static inline uint32_t bits_of(float x) { return (Float){.number = x}.bits; }
static inline float float_of(uint32_t bits) { return (Float){.bits = bits}.number; }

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

// glibc's vector sin and cos may pass 1 by a unit or two of the last place, and an `acos` or a
// `sqrt(1 - x)` would make a NaN of that.
static inline float within_one_f4(float x) {
    const uint32_t excess = bits_of(fabsf(x)) - bits_of(1.0f);
    return float_of(bits_of(x) - (excess < 16 ? excess : 0));
}

static inline double within_one_f8(double x) {
    typedef union { double number; uint64_t bits; } Double;
    const uint64_t excess = (Double){fabs(x)}.bits - (Double){1.0}.bits;
    return (Double){.bits = (Double){x}.bits - (excess < 16 ? excess : 0)}.number;
}

// exp and tanh are in every softmax and most activations. These inline versions take half the time
// of glibc's, which is also slow on the very negative numbers of a masked softmax. They are within
// 1.5 and 3 units of the last place.

#ifdef __FP_FAST_FMAF
#define MULTIPLY_ADD fmaf
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))
#endif

static inline float power_of_two(int32_t k) { return float_of((uint32_t)(k + 127) << 23); }

static inline float at_most(float x, float limit) {
    const uint32_t is_over = -(uint32_t)(x > limit);
    return float_of((bits_of(x) & ~is_over) | (bits_of(limit) & is_over));
}

// Split x into k ln 2 + r with a whole k and a small r, and return exp(r) - 1.
static inline float expm1_of_rest(float x, int32_t *k) {
    const float rounder = 0x1.8p23f;  // Next to it, floats are 1 apart: the addition rounds.
    const float shifted = MULTIPLY_ADD(x, 1.442695f, rounder), whole = shifted - rounder;
    *k = (int32_t)(bits_of(shifted) - bits_of(rounder));
    // ln 2 in two parts, of which the first is so short that its product is exact.
    const float r = MULTIPLY_ADD(whole, 2.1219444e-4f, MULTIPLY_ADD(whole, -0.693359375f, x));
    // Nearly Taylor's coefficients, fitted to make the largest error small.
    float sum = MULTIPLY_ADD(r, 0.001388251f, 0.00836658f);
    sum = MULTIPLY_ADD(r, sum, 0.0416672f);
    sum = MULTIPLY_ADD(r, sum, 0.16666543f);
    sum = MULTIPLY_ADD(r, sum, 0.49999997f);
    return MULTIPLY_ADD(r * r, sum, r);
}

static inline float inline_expf(float x) {
    const uint32_t keep = -(uint32_t)!(x < -104.0f);  // Below that, the result is 0.
    int32_t k;
    const float rest = 1.0f + expm1_of_rest(float_of(bits_of(at_most(x, 89.0f)) & keep), &k);
    // In two steps, since 2^k may be no float where the result still is one.
    return float_of(bits_of(rest * power_of_two(k >> 1) * power_of_two(k - (k >> 1))) & keep);
}

static inline float inline_tanhf(float x) {
    int32_t k;
    const float rest = expm1_of_rest(at_most(2.0f * fabsf(x), 20.0f), &k), scale = power_of_two(k);
    const float grown = MULTIPLY_ADD(scale, rest, scale - 1.0f);  // exp(2 |x|) - 1
    return copysignf(grown / (grown + 2.0f), x);
}
