// A whole step of a Llama-like decoder in one call.
#include <stdbool.h>
#include <stdlib.h>

#include "tile.h"
#include "workspace.h"

EXPORTED int vector_lanes(void) { return LANES; }

EXPORTED bool can_run_avx2(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return false;
#endif
}

EXPORTED bool can_run_avx512(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
#else
    return false;
#endif
}

static void *zeros(size_t bytes) {
    void *memory;
    return posix_memalign(&memory, CACHE_LINE, bytes) ? NULL : memset(memory, 0, bytes);
}

EXPORTED void close_workspace(struct workspace *workspace) {
    if (workspace->threads) stop_threads(workspace->threads);
    free(workspace->inputs), free(workspace->input_scales), free(workspace->qkv), free(workspace->attended);
    free(workspace->activated), free(workspace->query_tiles), free(workspace->scratch), free(workspace);
}

// For steps of up to `rows` tokens. Returns NULL if memory or threads are short.
EXPORTED struct workspace *open_workspace(const struct model *model, int threads, int rows) {
    const struct layer *layer = model->layers;
    size_t widest = MAX(layer->qkv.inputs, MAX(layer->attention_output.inputs, layer->down.inputs));
    size_t scratch_floats = MAX(attention_scratch_floats(model), MAX(widest, (size_t)model->head.outputs));
    scratch_floats = CEIL_DIV(scratch_floats, ALIGNMENT) * ALIGNMENT;
    size_t column_bytes = rows * sizeof(float);
    struct workspace *workspace = malloc(sizeof *workspace);
    if (!workspace) return NULL;
    *workspace = (struct workspace){
        .model = model,
        .threads = start_threads(threads),
        .inputs = zeros(CEIL_DIV(rows, TILE_ROWS) * TILE_ROWS * widest * sizeof(float)),
        .input_scales = zeros(column_bytes),
        .qkv = zeros(layer->qkv.outputs * column_bytes),
        .attended = zeros(layer->attention_output.inputs * column_bytes),
        .activated = zeros(layer->down.inputs * column_bytes),
        .query_tiles = zeros((size_t)rows * CEIL_DIV(model->heads, TILE_ROWS) * sizeof(struct query_tile)),
        .scratch = zeros(threads * scratch_floats * sizeof(float)),
        .scratch_floats = scratch_floats,
    };
    if (workspace->threads && workspace->inputs && workspace->input_scales && workspace->qkv &&
        workspace->attended && workspace->activated && workspace->query_tiles && workspace->scratch)
        return workspace;
    close_workspace(workspace);
    return NULL;
}

static void project(struct workspace *workspace, const float *source, const struct norm *norm,
                    const struct matrix *matrix, int rows, enum ending ending, float *output) {
    prepare_inputs(workspace, matrix, source, norm, rows);
    multiply(workspace, matrix, rows, ending, output);
}

static void keep_logit_rows(struct workspace *workspace, struct step *step) {
    size_t hidden = workspace->model->layers->qkv.inputs, qkv = workspace->model->layers->qkv.outputs;
    for (int kept = 0; kept < step->logit_count; kept++) {
        int row = step->logit_rows[kept];
        memmove(step->residual + kept * hidden, step->residual + row * hidden, hidden * sizeof(float));
        memmove(workspace->qkv + kept * qkv, workspace->qkv + row * qkv, qkv * sizeof(float));
        step->positions[kept] = step->positions[row], step->tables[kept] = step->tables[row];
    }
    step->rows = step->logit_count;
}

EXPORTED void run_step(struct workspace *workspace, struct step *step) {
    const struct model *model = workspace->model;
    for (int index = 0; index < model->layer_count; index++) {
        const struct layer *layer = &model->layers[index];
        project(workspace, step->residual, &layer->attention_norm, &layer->qkv, step->rows, STORE, workspace->qkv);
        cache_keys_and_values(workspace, step, index);
        // Once the last keys and values are cached, only rows that yield a token matter.
        if (index == model->layer_count - 1) keep_logit_rows(workspace, step);
        if (!step->rows) return;
        attend(workspace, step, index);
        project(workspace, workspace->attended, NULL, &layer->attention_output, step->rows, ADD, step->residual);
        project(workspace, step->residual, &layer->mlp_norm, &layer->gate_and_up, step->rows, SWIGLU,
                workspace->activated);
        project(workspace, workspace->activated, NULL, &layer->down, step->rows, ADD, step->residual);
    }
    project(workspace, step->residual, &model->final_norm, &model->head, step->rows, STORE, step->logits);
}
