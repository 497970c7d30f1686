// The inner loop of products and of attention: up to TILE_ROWS rows, times two vectors of columns.
//
// Each sum takes its terms in order, however many rows there are. So a row's result does not depend on
// the rows beside it, to the last bit.
#pragma once

#include "model.h"
#include "simd.h"

// Rows lie as [tile][chunk][row][CHUNK_WORDS], so that one pointer reaches all of a tile. A word is a
// float, or four bytes of int8.
#define CHUNK_WORDS 16
#define CHUNK_STRIDE (TILE_ROWS * CHUNK_WORDS)
#define PANEL_COLUMNS (2 * LANES)
#define CACHE_LINE 64

#define EACH_ROW(rows) _Pragma("GCC unroll 12") for (int row = 0; row < (rows); row++)

// Sums stay in registers only if the compiler knows how many rows there are.
#define ROWS_CASE(count, function, ...) \
    case count: \
        if (count <= TILE_ROWS) function(MIN(count, TILE_ROWS), __VA_ARGS__); \
        break;
#define WITH_CONSTANT_ROWS(rows, ...) \
    switch (rows) { \
        ROWS_CASE(1, __VA_ARGS__) ROWS_CASE(2, __VA_ARGS__) ROWS_CASE(3, __VA_ARGS__) \
        ROWS_CASE(4, __VA_ARGS__) ROWS_CASE(5, __VA_ARGS__) ROWS_CASE(6, __VA_ARGS__) \
        ROWS_CASE(7, __VA_ARGS__) ROWS_CASE(8, __VA_ARGS__) ROWS_CASE(9, __VA_ARGS__) \
        ROWS_CASE(10, __VA_ARGS__) ROWS_CASE(11, __VA_ARGS__) ROWS_CASE(12, __VA_ARGS__) \
    }

// Of one column, for one word of a row.
INLINE size_t item_bytes(enum format format) { return format == BF16 || format == FP16 ? 2 : 4; }

INLINE size_t tiled_offset(int row, int chunks) {
    return (size_t)(row / TILE_ROWS) * chunks * CHUNK_STRIDE + row % TILE_ROWS * CHUNK_WORDS;
}

// Where a tiled row has this word, from its first.
INLINE size_t word_offset(int word) {
    return (size_t)((unsigned)word / CHUNK_WORDS) * CHUNK_STRIDE + (unsigned)word % CHUNK_WORDS;
}

INLINE void prefetch(const char *from, size_t bytes) {
    for (size_t offset = 0; offset < bytes; offset += CACHE_LINE) __builtin_prefetch(from + offset);
}

// Adds the first `count` words of a chunk. In bf16, a word of `left` holds a column of each vector.
INLINE void accumulate(int rows, enum format format, floats sums[][2], const float *chunk, int count,
                       const char *left, const char *right, size_t stride) {
#pragma GCC unroll 2
    for (int word = 0; word < count; word++, left += stride, right += stride) {
        floats first, second;
        if (format == BF16) {
            words pairs = (words)load(left);
            first = (floats)(pairs << 16), second = (floats)(pairs & 0xffff0000);
        } else if (format == FP16) {
            first = load_fp16(left), second = load_fp16(right);
        } else {
            first = load(left), second = load(right);
        }
        EACH_ROW(rows) {
            floats input = broadcast(chunk[row * CHUNK_WORDS + word]);
            sums[row][0] = multiply_add(input, first, sums[row][0]);
            sums[row][1] = multiply_add(input, second, sums[row][1]);
        }
    }
}
