// Rows times packed weights, with the scales, the bias, and the residual or the activation applied on the way out.
#include "tile.h"
#include "workspace.h"

// The inputs that pass by each panel of weights should stay in a core's L2 cache.
#define BLOCK_BYTES (256 * 1024)
// With fewer, waiting for the weights would take longer than multiplying by them.
#define MIN_BLOCK_TILES 4
// A lone tile fetches only this far ahead, so that memory sees one stream.
#define LONE_TILE_AHEAD_BYTES 8192

struct product {
    const struct workspace *workspace;
    const struct matrix *matrix;
    float *output;
    enum ending ending;
    int rows, chunks, panels, block_tiles;
};

struct operands {
    const float *tile;
    const char *panel;
    int chunks;
    // This tile's share of the next panel, so that memory is read all the while, and not by one tile.
    const char *ahead;
    size_t ahead_bytes_a_chunk;
};

INLINE void multiply_floats(int rows, enum format format, struct operands in, floats result[][2]) {
    size_t stride = PANEL_COLUMNS * item_bytes(format);
    floats sums[TILE_ROWS][2];
    EACH_ROW(rows) sums[row][0] = sums[row][1] = (floats){0};
    for (int chunk = 0; chunk < in.chunks; chunk++, in.tile += CHUNK_STRIDE, in.panel += CHUNK_WORDS * stride) {
        prefetch(in.ahead + chunk * in.ahead_bytes_a_chunk, in.ahead_bytes_a_chunk);
        accumulate(rows, format, sums, in.tile, CHUNK_WORDS, in.panel, in.panel + stride / 2, stride);
    }
    EACH_ROW(rows) result[row][0] = sums[row][0], result[row][1] = sums[row][1];
}

INLINE void multiply_bytes(int rows, struct operands in, const int32_t *offsets, floats result[][2]) {
    ints sums[TILE_ROWS][2];
    EACH_ROW(rows) sums[row][0] = -(ints)load(offsets), sums[row][1] = -(ints)load(offsets + LANES);
    for (int chunk = 0; chunk < in.chunks; chunk++, in.tile += CHUNK_STRIDE) {
        prefetch(in.ahead + chunk * in.ahead_bytes_a_chunk, in.ahead_bytes_a_chunk);
#pragma GCC unroll 2
        for (int word = 0; word < CHUNK_WORDS; word++, in.panel += 2 * sizeof(ints)) {
            ints first = (ints)load(in.panel), second = (ints)load(in.panel + sizeof(ints));
            EACH_ROW(rows) {
                int32_t bytes;
                memcpy(&bytes, in.tile + row * CHUNK_WORDS + word, sizeof bytes);
                sums[row][0] = dot_bytes(sums[row][0], bytes + (ints){0}, first);
                sums[row][1] = dot_bytes(sums[row][1], bytes + (ints){0}, second);
            }
        }
    }
    EACH_ROW(rows) {
        result[row][0] = __builtin_convertvector(sums[row][0], floats);
        result[row][1] = __builtin_convertvector(sums[row][1], floats);
    }
}

static __attribute__((noinline)) void multiply_tile(const struct matrix *matrix, int rows, int column,
                                                    struct operands in, floats result[][2]) {
    switch (matrix->format) {
    case FP32: WITH_CONSTANT_ROWS(rows, multiply_floats, FP32, in, result) break;
    case BF16: WITH_CONSTANT_ROWS(rows, multiply_floats, BF16, in, result) break;
    case FP16: WITH_CONSTANT_ROWS(rows, multiply_floats, FP16, in, result) break;
    case INT8: WITH_CONSTANT_ROWS(rows, multiply_bytes, in, matrix->offsets + column, result) break;
    }
}

INLINE floats silu(floats x) {
    floats decayed = exp_of_negative((floats)((words)x | 0x80000000));
    return blend(x < 0, x * decayed, x) / (1 + decayed);
}

static void finish_tile(const struct product *work, int first_row, int rows, int column, floats result[][2]) {
    const struct matrix matrix = *work->matrix;
    for (int row = first_row; row < first_row + rows; row++) {
        floats first = result[row - first_row][0], second = result[row - first_row][1];
        if (matrix.scales) {
            float scale = work->workspace->input_scales[row];
            first *= load(matrix.scales + column) * scale, second *= load(matrix.scales + column + LANES) * scale;
        }
        if (matrix.bias) first += load(matrix.bias + column), second += load(matrix.bias + column + LANES);
        size_t at = (size_t)row * matrix.outputs + column;
        if (work->ending == SWIGLU) {
            store(work->output + at / 2, silu(first) * second);
            continue;
        }
        if (work->ending == ADD) first += load(work->output + at), second += load(work->output + at + LANES);
        store(work->output + at, first), store(work->output + at + LANES, second);
    }
}

static void multiply_panel(const void *job, int task, int thread) {
    (void)thread;
    const struct product *work = job;
    int panel = task % work->panels, first_tile = task / work->panels * work->block_tiles;
    int tiles = MIN(work->block_tiles, CEIL_DIV(work->rows, TILE_ROWS) - first_tile);
    size_t chunk_bytes = CHUNK_WORDS * PANEL_COLUMNS * item_bytes(work->matrix->format);
    size_t panel_bytes = work->chunks * chunk_bytes;
    struct operands in = {.panel = work->matrix->panels + panel * panel_bytes, .chunks = work->chunks};
    in.ahead = in.panel + (tiles == 1 ? LONE_TILE_AHEAD_BYTES : panel_bytes);
    in.ahead_bytes_a_chunk = CEIL_DIV(chunk_bytes / CACHE_LINE, tiles) * CACHE_LINE;
    for (int tile = first_tile; tile < first_tile + tiles; tile++) {
        floats result[TILE_ROWS][2];
        int row = tile * TILE_ROWS, rows = MIN(TILE_ROWS, work->rows - row);
        in.tile = work->workspace->inputs + tiled_offset(row, work->chunks);
        multiply_tile(work->matrix, rows, panel * PANEL_COLUMNS, in, result);
        finish_tile(work, row, rows, panel * PANEL_COLUMNS, result);
        in.ahead += work->chunks * in.ahead_bytes_a_chunk;
    }
}

void multiply(struct workspace *workspace, const struct matrix *matrix, int rows, enum ending ending, float *output) {
    int chunks = matrix->inputs / (matrix->format == INT8 ? 4 : 1) / CHUNK_WORDS;
    int tiles = CEIL_DIV(rows, TILE_ROWS), panels = matrix->outputs / PANEL_COLUMNS;
    int fitting = MAX(MIN_BLOCK_TILES, BLOCK_BYTES / (chunks * CHUNK_STRIDE * (int)sizeof(float)));
    int block_tiles = CEIL_DIV(tiles, CEIL_DIV(tiles, fitting));
    struct product work = {workspace, matrix, output, ending, rows, chunks, panels, block_tiles};
    run_tasks(workspace->threads, multiply_panel, &work, CEIL_DIV(tiles, block_tiles) * panels);
}
