// The 16-bit floats, held as their bits. Generated C and the tile runner both include this.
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
