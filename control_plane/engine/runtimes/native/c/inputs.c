// Turns rows into a product's inputs: normalized, in int8 also mixed and quantized, and tiled.
#include <math.h>

#include "tile.h"
#include "workspace.h"

struct preparation {
    const struct workspace *workspace;
    const struct matrix *matrix;
    const float *source;
    const struct norm *norm;
    int rows;
};

void normalize(const struct norm *norm, const float *source, float *target) {
    floats squares = {0};
    for (int at = 0; at < norm->width; at += LANES)
        squares = multiply_add(load(source + at), load(source + at), squares);
    float scale = 1 / sqrtf(sum_of_lanes(squares) / norm->width + norm->epsilon);
    for (int at = 0; at < norm->width; at += LANES)
        store(target + at, load(source + at) * scale * load(norm->weights + at));
}

// A Hadamard transform of each `size` values, without its scale.
static void mix(float *values, int width, int size) {
    for (int at = 0; at < width; at += LANES) {
        floats own = load(values + at);
#pragma GCC unroll 4
        for (int distance = 1; distance < LANES; distance *= 2) {
            floats signs = blend((lane_numbers() & distance) != 0, broadcast(-1), broadcast(1));
            if (distance < size) own = multiply_add(own, signs, swap_lanes(own, distance));
        }
        store(values + at, own);
    }
    for (int distance = LANES; distance < size; distance *= 2)
        for (int at = 0; at < width; at += LANES)
            if (!(at & distance)) {
                floats low = load(values + at), high = load(values + at + distance);
                store(values + at, low + high), store(values + at + distance, low - high);
            }
}

// To bytes whose zero is 128. Returns what a step of one stands for.
static float quantize(const float *restrict values, int width, float *restrict tiled) {
    floats largest = broadcast(1e-20f);
    for (int at = 0; at < width; at += LANES) largest = larger(largest, (floats)((words)load(values + at) & INT32_MAX));
    float scale = largest_lane(largest) / 127, inverse = 1 / scale;
    for (int first = 0; first < width; first += 4 * CHUNK_WORDS, tiled += CHUNK_STRIDE)
        for (int at = 0; at < 4 * CHUNK_WORDS; at++)
            ((uint8_t *)tiled)[at] = (uint8_t)(int32_t)(values[first + at] * inverse + 128.5f);
    return scale;
}

static void prepare_tile(const void *job, int tile, int thread) {
    const struct preparation *work = job;
    const struct matrix *matrix = work->matrix;
    int width = matrix->inputs;
    float *own = scratch_of(work->workspace, thread);
    for (int row = tile * TILE_ROWS; row < MIN(work->rows, (tile + 1) * TILE_ROWS); row++) {
        const float *values = work->source + (size_t)row * width;
        if (work->norm) {
            memset(own + width - ALIGNMENT, 0, ALIGNMENT * sizeof(float));
            normalize(work->norm, values, own);
            values = own;
        }
        if (matrix->format != INT8) {
            float *tiled = work->workspace->inputs + tiled_offset(row, width / CHUNK_WORDS);
            for (int at = 0; at < width; at += LANES) store(tiled + word_offset(at), load(values + at));
            continue;
        }
        if (matrix->mixed > 1) {
            values = memmove(own, values, width * sizeof(float));
            mix(own, width, matrix->mixed);
        }
        float *tiled = work->workspace->inputs + tiled_offset(row, width / 4 / CHUNK_WORDS);
        work->workspace->input_scales[row] = quantize(values, width, tiled) / sqrtf(matrix->mixed);
    }
}

void prepare_inputs(struct workspace *workspace, const struct matrix *matrix, const float *source,
                    const struct norm *norm, int rows) {
    struct preparation work = {workspace, matrix, source, norm, rows};
    run_tasks(workspace->threads, prepare_tile, &work, CEIL_DIV(rows, TILE_ROWS));
}
