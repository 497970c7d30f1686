// Causal attention over pages. A decode is a chunk of one token: both are cut into tiles of queries that
// share a KV head, and so share each load of its keys and values.
#include <math.h>

#include "tile.h"
#include "workspace.h"

_Static_assert(PAGE_TOKENS == CHUNK_WORDS, "a page's scores are a chunk of the product with its values");

// A page's keys are a whole number of these.
#define PIECE_BYTES (PAGE_TOKENS * CHUNK_WORDS * 2)

struct attention {
    const struct workspace *workspace;
    const struct step *step;
    int layer, tiles;
};

// One KV head's part of one sequence's pages, in one layer.
struct cache {
    char *first; // in page 0 of the pool
    const int32_t *page_numbers;
    size_t page_bytes, keys_bytes;
    int head_size;
};

static struct cache cache_of(const struct attention *work, int row, int kv_head) {
    const struct model *model = work->workspace->model;
    size_t keys_bytes = PAGE_TOKENS * model->head_size * item_bytes(model->kv_format);
    return (struct cache){
        model->pages + (size_t)(work->layer * model->kv_heads + kv_head) * 2 * keys_bytes,
        work->step->page_numbers + work->step->tables[row],
        (size_t)model->layer_count * model->kv_heads * 2 * keys_bytes,
        keys_bytes,
        model->head_size,
    };
}

INLINE char *keys_at(struct cache cache, int token) {
    return cache.first + cache.page_numbers[token / PAGE_TOKENS] * cache.page_bytes;
}

INLINE char *values_at(struct cache cache, int token) { return keys_at(cache, token) + cache.keys_bytes; }

// The keys, or the values, of the tokens from `first`, which begins a page, to `last`.
struct span {
    struct cache cache;
    int first, last;
    size_t part;    // where they begin in a page
    size_t fetched; // of the first page
};

// Pages lie apart, so the CPU cannot guess the next. Each phase fetches, between its sums, what the next reads.
INLINE void read_ahead(struct span *ahead, size_t bytes) {
    for (; bytes && ahead->first <= ahead->last; bytes -= PIECE_BYTES) {
        prefetch(keys_at(ahead->cache, ahead->first) + ahead->part + ahead->fetched, PIECE_BYTES);
        ahead->fetched += PIECE_BYTES;
        if (ahead->fetched == ahead->cache.keys_bytes) ahead->fetched = 0, ahead->first += PAGE_TOKENS;
    }
}

static void rotate(const struct model *model, const struct norm *norm, float *restrict head, int position) {
    int half = model->head_size / 2;
    const float *cosines = model->cosines + (size_t)position * half, *sines = model->sines + (size_t)position * half;
    if (norm->weights) normalize(norm, head, head);
    for (int at = 0; at < half; at++) {
        float low = head[at], high = head[half + at];
        head[at] = low * cosines[at] - high * sines[at];
        head[half + at] = high * cosines[at] + low * sines[at];
    }
}

INLINE void write_items(enum format format, void *target, int first, int stride, const float *values, int count) {
    for (int at = 0; at < count; at++)
        if (format == FP16) ((uint16_t *)target)[first + at * stride] = to_fp16(values[at]);
        else ((float *)target)[first + at * stride] = values[at];
}

static void cache_tile(const void *job, int task, int thread) {
    (void)thread;
    const struct attention *work = job;
    const struct model *model = work->workspace->model;
    const struct layer *layer = &model->layers[work->layer];
    int size = model->head_size, group = model->heads / model->kv_heads;
    // By rows first, as the product was, so that a thread mostly reads what it wrote.
    int tile = task / model->kv_heads, kv_head = task % model->kv_heads;
    for (int row = tile * TILE_ROWS; row < MIN(work->step->rows, (tile + 1) * TILE_ROWS); row++) {
        float *queries = work->workspace->qkv + (size_t)row * layer->qkv.outputs;
        float *key = queries + (model->heads + kv_head) * size, *value = key + model->kv_heads * size;
        int position = work->step->positions[row], slot = position % PAGE_TOKENS;
        for (int head = kv_head * group; head < (kv_head + 1) * group; head++)
            rotate(model, &layer->query_norm, queries + head * size, position);
        rotate(model, &layer->key_norm, key, position);
        struct cache cache = cache_of(work, row, kv_head);
        write_items(model->kv_format, keys_at(cache, position), slot, PAGE_TOKENS, key, size);
        write_items(model->kv_format, values_at(cache, position), slot * size, 1, value, size);
    }
}

void cache_keys_and_values(struct workspace *workspace, const struct step *step, int layer) {
    struct attention work = {workspace, step, layer, CEIL_DIV(step->rows, TILE_ROWS)};
    run_tasks(workspace->threads, cache_tile, &work, work.tiles * workspace->model->kv_heads);
}

// Of the tokens from `first`, which begins a page, to `last`. Past `last` the scores mean nothing.
INLINE void score(int rows, enum format format, struct cache cache, const float *queries, int first, int last,
                  float *scores, struct span ahead) {
    size_t stride = PAGE_TOKENS * item_bytes(format), chunk_bytes = CHUNK_WORDS * stride;
    for (int token = first; token <= last; token += PANEL_COLUMNS) {
        const char *keys[2];
        for (int side = 0; side < 2; side++) {
            int at = token + side * LANES;
            keys[side] = keys_at(cache, MIN(at, last)) + at % PAGE_TOKENS * item_bytes(format);
        }
        floats sums[TILE_ROWS][2];
        EACH_ROW(rows) sums[row][0] = sums[row][1] = (floats){0};
        for (int chunk = 0; chunk < cache.head_size / CHUNK_WORDS; chunk++) {
            size_t offset = chunk * chunk_bytes;
            read_ahead(&ahead, CEIL_DIV(PANEL_COLUMNS, PAGE_TOKENS) * chunk_bytes);
            accumulate(rows, format, sums, queries + chunk * CHUNK_STRIDE, CHUNK_WORDS, keys[0] + offset,
                       keys[1] + offset, stride);
        }
        EACH_ROW(rows) {
            store(scores + row * CHUNK_WORDS + word_offset(token - first), sums[row][0]);
            store(scores + row * CHUNK_WORDS + word_offset(token - first + LANES), sums[row][1]);
        }
    }
}

// Turns one query's `count` scores into weights, which are 0 outside `from` to `to`. Returns their sum.
static float softmax(float *scores, int count, int from, int to) {
    floats largest = broadcast(-INFINITY), total = {0};
    for (int at = 0; at < count; at += LANES) {
        floats values = load(scores + word_offset(at));
        if (at < from || at + LANES > to) {
            ints tokens = lane_numbers() + at;
            values = blend((tokens >= from) & (tokens <= to), values, broadcast(-INFINITY));
            store(scores + word_offset(at), values);
        }
        largest = larger(largest, values);
    }
    float top = largest_lane(largest);
    for (int at = 0; at < count; at += LANES) {
        floats weights = exp_of_negative(load(scores + word_offset(at)) - top);
        store(scores + word_offset(at), weights);
        total += weights;
    }
    return sum_of_lanes(total);
}

INLINE void weigh_values(int rows, enum format format, struct cache cache, const float *weights, int first, int last,
                         const float *totals, float *const *outputs, struct span ahead) {
    size_t stride = cache.head_size * item_bytes(format);
    for (int column = 0; column < cache.head_size; column += PANEL_COLUMNS) {
        // Where a head is an odd number of vectors, its last is computed twice.
        int second = MIN(column + LANES, cache.head_size - LANES);
        floats sums[TILE_ROWS][2];
        EACH_ROW(rows) sums[row][0] = sums[row][1] = (floats){0};
        for (int token = first; token <= last; token += PAGE_TOKENS) {
            const char *values = values_at(cache, token);
            read_ahead(&ahead, MAX(PIECE_BYTES, PAGE_TOKENS * PANEL_COLUMNS * item_bytes(format)));
            accumulate(rows, format, sums, weights + word_offset(token - first), MIN(PAGE_TOKENS, last + 1 - token),
                       values + column * item_bytes(format), values + second * item_bytes(format), stride);
        }
        EACH_ROW(rows) {
            store(outputs[row] + column, sums[row][0] * (1 / totals[row]));
            store(outputs[row] + second, sums[row][1] * (1 / totals[row]));
        }
    }
}

size_t attention_scratch_floats(const struct model *model) {
    return (size_t)TILE_ROWS * (model->head_size + model->context_tokens + 2 * PANEL_COLUMNS + PAGE_TOKENS);
}

static int first_seen(const struct layer *layer, int position) {
    return layer->window ? MAX(0, position + 1 - layer->window) : 0;
}

// Empty where there is no such task.
static struct span keys_of(const struct attention *work, int task) {
    const struct model *model = work->workspace->model;
    if (task < 0 || task == work->tiles * model->kv_heads) return (struct span){.last = -1};
    struct query_tile tile = work->workspace->query_tiles[task % work->tiles];
    int group = model->heads / model->kv_heads, row = tile.first / group;
    return (struct span){
        .cache = cache_of(work, row, task / work->tiles),
        .first = first_seen(&model->layers[work->layer], work->step->positions[row]) / PAGE_TOKENS * PAGE_TOKENS,
        .last = work->step->positions[(tile.first + tile.count - 1) / group],
    };
}

// A prompt's tiles read the same pages one after another.
static struct span not_read_by(struct span earlier, struct span span) {
    if (span.cache.first == earlier.cache.first && span.cache.page_numbers == earlier.cache.page_numbers)
        span.first = CEIL_DIV(earlier.last + 1, PAGE_TOKENS) * PAGE_TOKENS;
    return span;
}

static void attend_tile(const void *job, int task, int thread) {
    const struct attention *work = job;
    const struct workspace *workspace = work->workspace;
    const struct model *model = workspace->model;
    const struct layer *layer = &model->layers[work->layer];
    struct query_tile tile = workspace->query_tiles[task % work->tiles];
    int kv_head = task / work->tiles, size = model->head_size, group = model->heads / model->kv_heads;
    float *queries = scratch_of(workspace, thread), *scores = queries + TILE_ROWS * size;
    float *outputs[TILE_ROWS], totals[TILE_ROWS], scale = 1 / sqrtf(size);
    int positions[TILE_ROWS] = {0};

    for (int query = 0; query < tile.count; query++) {
        size_t row = (tile.first + query) / group, column = (kv_head * group + (tile.first + query) % group) * size;
        const float *source = workspace->qkv + row * layer->qkv.outputs + column;
        for (int at = 0; at < size; at += LANES)
            store(queries + query * CHUNK_WORDS + word_offset(at), load(source + at) * scale);
        outputs[query] = workspace->attended + row * layer->attention_output.inputs + column;
        positions[query] = work->step->positions[row];
    }
    struct span keys = keys_of(work, task);
    struct span values = not_read_by(keys_of(work, task - 1), keys), next = not_read_by(keys, keys_of(work, task + 1));
    struct cache cache = keys.cache;
    int first = keys.first, last = keys.last;
    values.part = cache.keys_bytes;

    if (model->kv_format == FP16)
        WITH_CONSTANT_ROWS(tile.count, score, FP16, cache, queries, first, last, scores, values)
    else WITH_CONSTANT_ROWS(tile.count, score, FP32, cache, queries, first, last, scores, values)
    for (int query = 0; query < tile.count; query++)
        totals[query] = softmax(scores + query * CHUNK_WORDS, last + 1 - first,
                                first_seen(layer, positions[query]) - first, positions[query] - first);
    if (model->kv_format == FP16)
        WITH_CONSTANT_ROWS(tile.count, weigh_values, FP16, cache, scores, first, last, totals, outputs, next)
    else WITH_CONSTANT_ROWS(tile.count, weigh_values, FP32, cache, scores, first, last, totals, outputs, next)
}

void attend(struct workspace *workspace, const struct step *step, int layer) {
    int group = workspace->model->heads / workspace->model->kv_heads, tiles = 0;
    for (int row = 0, end = 0; row < step->rows; row = end) {
        while (end < step->rows && step->tables[end] == step->tables[row]) end++;
        for (int query = row * group; query < end * group; query += TILE_ROWS)
            workspace->query_tiles[tiles++] = (struct query_tile){query, MIN(TILE_ROWS, end * group - query)};
    }
    struct attention work = {workspace, step, layer, tiles};
    run_tasks(workspace->threads, attend_tile, &work, tiles * workspace->model->kv_heads);
}
