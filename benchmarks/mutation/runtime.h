/* What a GPU and a launcher give a kernel: its arguments, conversions and matrix products. None of
 * this is mutated. */
#ifndef LASTBIT_BENCHMARKS_MUTATION_RUNTIME_H_
#define LASTBIT_BENCHMARKS_MUTATION_RUNTIME_H_

#include "lastbit/kernel.h"

/* A pointer is null if the call lacks that input. */
typedef struct Params {
  const LastbitTensor *q, *kv_cache, *k_cache, *v_cache, *out;
  const LastbitTensor *k_scale, *v_scale, *mask, *bias;
  const int32_t *qo_indptr, *seq_lens, *block_table, *topk_indices, *topk_length;
  const int32_t *kv_indptr, *kv_indices, *kv_last_page_len;
  const float *sinks, *alibi_slopes, *kv_scale;
  float* lse;
  int64_t requests, tokens, heads, table_width, topk;
  int64_t window_left, window_right, chunk;
  int causal, top_left;
  float sm_scale, softcap;
  void* workspace;
} Params;

/* Each kernel defines these three. */
extern const LastbitCapability kCapability;
int64_t WorkspaceBytes(const Params* p);
void Launch(const Params* p);

static inline int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }

/* to[i] = from[offset + i] * factor, where `from` holds elements of `dtype`. */
void LoadRow(float* to, const void* from, int32_t dtype, int64_t offset, int64_t count,
             float factor);
/* to[offset + i] = from[i] * factor, rounded to nearest. */
void StoreRow(void* to, int32_t dtype, int64_t offset, const float* from, int64_t count,
              float factor);
void RoundRow(float* row, int32_t dtype, int64_t count);
void ClearRow(float* row, int64_t count);
void ScaleRow(float* row, int64_t count, float factor);

/* scores[j] = query . keys[j], for `count` keys that lie `stride` apart. */
void MultiplyKeys(float* scores, const float* query, const float* keys, int64_t stride,
                  int64_t count, int64_t width);
/* sum += weights[j] * values[j], likewise. As in a matrix unit, 0 times NaN is NaN. */
void AddValues(float* sum, const float* weights, const float* values, int64_t stride, int64_t count,
               int64_t width);

#endif /* LASTBIT_BENCHMARKS_MUTATION_RUNTIME_H_ */
