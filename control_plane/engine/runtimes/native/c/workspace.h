// The threads and buffers of one runtime, and the parts of a step that use them.
#pragma once

#include "model.h"
#include "threads.h"

// Some queries of one sequence, numbered as row * group + head in the group.
struct query_tile {
    int32_t first, count;
};

struct workspace {
    const struct model *model;
    struct threads *threads;
    float *inputs, *input_scales; // of the next product, tiled
    float *qkv, *attended, *activated;
    struct query_tile *query_tiles;
    float *scratch; // a part for each thread
    size_t scratch_floats;
};

enum ending { STORE, ADD, SWIGLU };

static inline float *scratch_of(const struct workspace *workspace, int thread) {
    return workspace->scratch + thread * workspace->scratch_floats;
}

// Normalizes the source's rows unless `norm` is NULL, and makes them the inputs of `matrix`.
void prepare_inputs(struct workspace *, const struct matrix *, const float *source, const struct norm *, int rows);
void multiply(struct workspace *, const struct matrix *, int rows, enum ending, float *output);
void normalize(const struct norm *, const float *source, float *target);

size_t attention_scratch_floats(const struct model *);
// Rotates the queries and keys in `qkv`, and writes the keys and values to their pages.
void cache_keys_and_values(struct workspace *, const struct step *, int layer);
void attend(struct workspace *, const struct step *, int layer);
