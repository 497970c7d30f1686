// All that differs between CPUs. The library is compiled once for each branch here.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX512VNNI__)
#include <immintrin.h>
#define LANES 16
// A tile's sums take two registers a row, and the operands need the rest.
#define TILE_ROWS 12
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define TILE_ROWS 6
#else
#define LANES 4
#define TILE_ROWS 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

INLINE floats load(const void *from) {
    floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

INLINE void store(void *to, floats values) { memcpy(to, &values, sizeof values); }

INLINE floats broadcast(float value) { return value - (floats){0}; }

INLINE floats blend(ints mask, floats if_set, floats if_clear) {
    return (floats)((mask & (ints)if_set) | (~mask & (ints)if_clear));
}

INLINE ints lane_numbers(void) {
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ints)load(numbers);
}

// `dot_bytes` adds to each sum four products of an unsigned input and a signed weight.
// `swap_lanes` exchanges the lanes that are `distance` apart, which is a power of two.
#if LANES == 16

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats load_fp16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }

INLINE floats swap_lanes(floats values, int distance) {
    return _mm512_permutexvar_ps((__m512i)(lane_numbers() ^ distance), values);
}

INLINE ints dot_bytes(ints sums, ints inputs, ints weights) {
    // Around the intrinsic, GCC copies every sum to another register and back.
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
}

#elif LANES == 8

INLINE floats multiply_add(floats a, floats b, floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE floats larger(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats load_fp16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }

INLINE floats swap_lanes(floats values, int distance) {
    return _mm256_permutevar8x32_ps(values, (__m256i)(lane_numbers() ^ distance));
}

INLINE ints dot_bytes(ints sums, ints inputs, ints weights) {
    static const int16_t ones[16] __attribute__((aligned(32))) = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    ints products;
    // Export sees that two products fit in 16 bits. As one statement, this needs one spare register.
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+x"(sums), "=&x"(products)
            : "x"(inputs), "x"(weights), "m"(ones));
    return sums;
}

#else

INLINE floats multiply_add(floats a, floats b, floats c) { return a * b + c; }
INLINE floats larger(floats a, floats b) { return blend(a > b, a, b); }

INLINE floats load_fp16(const void *from) {
    uint16_t halves[LANES];
    memcpy(halves, from, sizeof halves);
    words bits = {halves[0], halves[1], halves[2], halves[3]};
    floats magnitudes = (floats)((bits & 0x7fff) << 13) * 0x1p112f;
    return (floats)((words)magnitudes | (bits & 0x8000) << 16);
}

INLINE floats swap_lanes(floats values, int distance) {
    return (floats){values[distance], values[1 ^ distance], values[2 ^ distance], values[3 ^ distance]};
}

INLINE ints dot_bytes(ints sums, ints inputs, ints weights) {
    typedef int16_t shorts __attribute__((vector_size(4 * LANES)));
    typedef uint16_t unsigned_shorts __attribute__((vector_size(4 * LANES)));
    shorts even = ((shorts)inputs & 255) * ((shorts)((unsigned_shorts)weights << 8) >> 8);
    shorts odd = (shorts)((unsigned_shorts)inputs >> 8) * ((shorts)weights >> 8);
    ints pairs = (ints)(even + odd);
    return sums + ((ints)((words)pairs << 16) >> 16) + (pairs >> 16);
}

#endif

INLINE float sum_of_lanes(floats values) {
    for (int distance = LANES / 2; distance; distance /= 2) values += swap_lanes(values, distance);
    return values[0];
}

INLINE float largest_lane(floats values) {
    for (int distance = LANES / 2; distance; distance /= 2) values = larger(values, swap_lanes(values, distance));
    return values[0];
}

// Rounds to the nearest, and saturates.
INLINE uint16_t to_fp16(float value) {
    float scaled = MIN(__builtin_fabsf(value), 65504.0f) * 0x1p-112f;
    uint32_t magnitude, sign;
    memcpy(&magnitude, &scaled, sizeof magnitude);
    memcpy(&sign, &value, sizeof sign);
    return (uint16_t)((magnitude + 0x1000) >> 13 | (sign >> 16 & 0x8000));
}

// For x up to 0, within two units in the last place. Under -60 it is 0, so that no slow subnormal follows.
INLINE floats exp_of_negative(floats x) {
    const float rounder = 0x1.8p23f;
    floats shifted = multiply_add(x, broadcast(1.44269504f), broadcast(rounder));
    floats power = shifted - rounder;
    floats rest = multiply_add(power, broadcast(-0.693359375f), x);
    rest = multiply_add(power, broadcast(2.12194440e-4f), rest);
    static const float taylor[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    floats series = broadcast(1 / 720.0f);
    for (int term = 0; term < 6; term++) series = multiply_add(series, rest, broadcast(taylor[term]));
    return (floats)((x > -60.0f) & (ints)((words)series + ((words)shifted << 23)));
}
