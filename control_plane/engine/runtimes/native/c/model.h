// What Python hands to the library. `library.py` mirrors these structures.
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))
#define PAGE_TOKENS 16
// Every row's width is padded with zeros to a multiple of this.
#define ALIGNMENT 64

enum format { FP32, BF16, FP16, INT8 };

struct matrix {
    const char *panels;     // [panel][word of a row][PANEL_COLUMNS]
    const float *bias;      // or NULL
    const float *scales;    // int8: of each column
    const int32_t *offsets; // int8: what the inputs' zero point adds to each column
    int32_t format, inputs, outputs;
    int32_t mixed; // int8: the size of the Hadamard transform that the weights undo, or 1
};

struct norm {
    const float *weights; // NULL where the model has no such norm
    float epsilon;
    int32_t width; // without padding
};

struct layer {
    struct norm attention_norm, query_norm, key_norm, mlp_norm;
    struct matrix qkv, attention_output;
    struct matrix gate_and_up; // a panel has a vector of each
    struct matrix down;
    int32_t window; // how many tokens a query sees, or 0 for all
};

struct model {
    const struct layer *layers;
    struct norm final_norm;
    struct matrix head;
    const float *cosines, *sines; // [position][head_size / 2]
    // [page][layer][KV head], and in each the keys as [dimension][token], then the values as [token][dimension].
    char *pages;
    int32_t kv_format, layer_count, heads, kv_heads, head_size, context_tokens;
};

// A row for each token. A sequence's rows are together, and in order. Running a step overwrites these.
struct step {
    float *residual; // the tokens' embeddings
    int32_t *positions;
    int32_t *tables; // where its sequence's page numbers begin in `page_numbers`
    const int32_t *page_numbers;
    const int32_t *logit_rows; // rising
    float *logits;
    int32_t rows, logit_count;
};

struct draw {
    double temperature; // 0 is greedy
    double top_k, top_p;
    double uniform; // a random number from 0 up to 1
};
