// Chooses a token for every row of logits at once, as `sampling.py` does for one.
#include <math.h>
#include <stdbool.h>

#include "simd.h"
#include "workspace.h"

struct sampling {
    const struct workspace *workspace;
    const float *logits;
    const struct draw *draws;
    int32_t *tokens;
};

// The sum, or the number, of those weights that reach the floor.
INLINE float block_total(const float *weights, float floor, bool counting) {
    floats total = {0};
    for (int at = 0; at < ALIGNMENT; at += LANES) {
        floats values = load(weights + at);
        total += (floats)((values >= floor) & (ints)(counting ? broadcast(1) : values));
    }
    return sum_of_lanes(total);
}

// Blocks are added as doubles, or the many unlikely tokens would be lost beside a likely one.
INLINE double total_from(const float *weights, int width, float floor, bool counting) {
    double total = 0;
    for (int at = 0; at < width; at += ALIGNMENT) total += block_total(weights + at, floor, counting);
    return total;
}

// The highest floor that keeps this much. Positive floats sort as their bits do, so it is found bit by bit.
INLINE float floor_keeping(const float *weights, int width, double wanted, bool counting) {
    union { uint32_t bits; float value; } floor = {0}, higher;
    for (uint32_t bit = 1 << 29; bit; bit /= 2) {
        higher.bits = floor.bits | bit;
        if (total_from(weights, width, higher.value, counting) >= wanted) floor = higher;
    }
    return floor.value;
}

static int draw_token(const float *weights, int width, struct draw draw) {
    float floor = 0x1p-126f;
    if (draw.top_k > 0 && draw.top_k < width) floor = fmaxf(floor, floor_keeping(weights, width, draw.top_k, true));
    if (draw.top_p < 1) {
        double wanted = draw.top_p * total_from(weights, width, floor, false);
        floor = fmaxf(floor, floor_keeping(weights, width, wanted, false));
    }
    double left = draw.uniform * total_from(weights, width, floor, false);
    int block = 0, token = 0;
    for (int at = 0; at < width && left >= 0; at += ALIGNMENT) {
        float total = block_total(weights + at, floor, false);
        if (total > 0) block = at, left -= total;
    }
    left += block_total(weights + block, floor, false);
    for (int at = block; at < block + ALIGNMENT && left >= 0; at++)
        if (weights[at] >= floor) token = at, left -= weights[at];
    return token;
}

static void sample_row(const void *job, int row, int thread) {
    const struct sampling *work = job;
    struct draw draw = work->draws[row];
    int width = work->workspace->model->head.outputs; // its padding is minus infinity
    const float *logits = work->logits + (size_t)row * width;
    floats largest = broadcast(-INFINITY);
    ints places = {0};
    for (int at = 0; at < width; at += LANES) {
        ints is_larger = load(logits + at) > largest;
        largest = blend(is_larger, load(logits + at), largest);
        places = (is_larger & at) | (~is_larger & places);
    }
    float top = largest_lane(largest);
    if (draw.temperature == 0) {
        int token = width;
        for (int lane = 0; lane < LANES; lane++)
            if (largest[lane] == top) token = MIN(token, places[lane] + lane);
        work->tokens[row] = token;
        return;
    }
    float *weights = scratch_of(work->workspace, thread), sharpness = (float)(1 / draw.temperature);
    for (int at = 0; at < width; at += LANES)
        store(weights + at, exp_of_negative((load(logits + at) - top) * sharpness));
    work->tokens[row] = draw_token(weights, width, draw);
}

EXPORTED void sample(struct workspace *workspace, const float *logits, const struct draw *draws, int rows,
                     int32_t *tokens) {
    struct sampling work = {workspace, logits, draws, tokens};
    run_tasks(workspace->threads, sample_row, &work, rows);
}
