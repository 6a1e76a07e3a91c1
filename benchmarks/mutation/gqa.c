/* Split-KV paged GQA, for decode and prefill. A block packs the tokens and heads that share a KV
 * head, visits only the tiles that they can see, and masks only the tiles at the edges. */
#include <math.h>

#include "runtime.h"

const LastbitCapability kCapability = {
    .version = LASTBIT_KERNEL_VERSION,
    .memory = LASTBIT_MEMORY_HOST,
    .op = "paged_attention",
    .parameters =
        "q,k_cache,v_cache,k_scale,v_scale,kv_indptr,kv_indices,kv_last_page_len,qo_indptr,sinks,"
        "sm_scale,causal,causal_align,window_left,window_right,attention_chunk,softcap,"
        "alibi_slopes,mask,bias,v_head_dim,out,lse",
    .dtypes = "bf16,fp16",
    .kv_formats = "same,e4m3",
    .features = "strides,head-scales,token-scales",
};

enum { kWidest = 512, kTile = 32, kRows = 32, kMostSplits = 7, kFewestKeys = 128, kFewTokens = 64 };

/* Some rows of one request and one KV head. Its rows see keys from `begin` to `end` at most. */
typedef struct Block {
  int64_t request, kv_head, length, first_row, rows, begin, end;
} Block;

/* One token's head, at `position`. It sees keys from `begin` to `end`. */
typedef struct Row {
  int64_t token, head, position, begin, end;
} Row;

/* A block's shared memory. */
static float queries[kRows][kWidest], keys[kTile][kWidest], values[kTile][kWidest];
static float sums[kRows][kWidest], scores[kRows][kTile], peaks[kRows], totals[kRows];
static Row rows[kRows];

/* Mutants start here. */

static int64_t Group(const Params* p) { return p->heads / p->k_cache->shape[2]; }

static int64_t LengthOf(const Params* p, int64_t request) {
  const int64_t pages = p->kv_indptr[request + 1] - p->kv_indptr[request];
  if (pages == 0) return 0;
  return (pages - 1) * p->k_cache->shape[1] + p->kv_last_page_len[request];
}

static int64_t SplitCount(const Params* p) {
  if (p->tokens > kFewTokens) return 1;
  int64_t longest = 1;
  for (int64_t i = 0; i < p->requests; ++i) longest = Max(longest, LengthOf(p, i));
  return Min((longest + kFewestKeys - 1) / kFewestKeys, kMostSplits);
}

static Row RowAt(const Params* p, const Block* b, int64_t packed) {
  const int64_t count = p->qo_indptr[b->request + 1] - p->qo_indptr[b->request];
  const int64_t query = packed / Group(p);
  Row row = {.token = p->qo_indptr[b->request] + query};
  row.head = b->kv_head * Group(p) + packed % Group(p);
  row.position = p->top_left ? query : b->length - count + query;
  row.end = b->length;
  if (p->causal) row.end = Min(row.end, row.position + 1);
  if (p->window_right >= 0) row.end = Min(row.end, row.position + p->window_right + 1);
  if (p->window_left >= 0) row.begin = Max(row.position - p->window_left, 0);
  if (p->chunk > 0) {
    const int64_t start = row.position < 0 ? -p->chunk : row.position / p->chunk * p->chunk;
    row.begin = Max(row.begin, start);
    row.end = Min(row.end, start + p->chunk);
  }
  return row;
}

/* One for the whole cache, or for each KV head. A key's own scale is applied as it is loaded. */
static float HeadScale(const LastbitTensor* scale, int64_t kv_head) {
  if (!scale || scale->rank == 3) return 1;
  return ((const float*)scale->data)[scale->shape[0] > 1 ? kv_head : 0];
}

static void LoadCached(const Params* p, const Block* b, const LastbitTensor* cache,
                       const LastbitTensor* scale, int64_t position, float* to) {
  if (position < b->begin || position >= b->end) {
    ClearRow(to, cache->shape[3]);
    return;
  }
  const int64_t page = p->kv_indices[p->kv_indptr[b->request] + position / cache->shape[1]];
  const int64_t slot = position % cache->shape[1];
  float factor = 1;
  if (scale && scale->rank == 3) {
    const int64_t own = page * scale->strides[0] + slot * scale->strides[1] + b->kv_head;
    factor = ((const float*)scale->data)[own];
  }
  const int64_t at = page * cache->strides[0] + slot * cache->strides[1];
  const int64_t width = cache->shape[3];
  LoadRow(to, cache->data, cache->dtype, at + b->kv_head * cache->strides[2], width, factor);
}

static float BiasAt(const LastbitTensor* bias, const Row* row, int64_t key) {
  int64_t at = row->token * bias->strides[0] + key;
  if (bias->rank == 3) at += row->head * bias->strides[1];
  return ((const float*)bias->data)[at];
}

static int IsVisible(const Params* p, const Row* row, int64_t key) {
  if (key < row->begin || key >= row->end) return 0;
  return !p->mask || ((const uint8_t*)p->mask->data)[row->token * p->mask->strides[0] + key];
}

/* Marks the keys that the row sees in `seen`. */
static void ScoreTile(const Params* p, const Block* b, int r, int64_t start, int* seen) {
  const Row* row = &rows[r];
  const float scale = p->sm_scale * HeadScale(p->k_scale, b->kv_head);
  const int is_edge = p->mask || start < row->begin || start + kTile > row->end;
  MultiplyKeys(scores[r], queries[r], keys[0], kWidest, kTile, p->q->shape[2]);
  for (int j = 0; j < kTile; ++j) {
    if (is_edge && !IsVisible(p, row, start + j)) {
      scores[r][j] = -INFINITY;
      continue;
    }
    seen[j] = 1;
    float score = scores[r][j] * scale;
    if (p->softcap > 0) score = p->softcap * tanhf(score / p->softcap);
    if (p->alibi_slopes) score += p->alibi_slopes[row->head] * (float)(start + j - row->position);
    if (p->bias) score += BiasAt(p->bias, row, start + j);
    scores[r][j] = score;
  }
}

static void WeighTile(const Params* p, int r) {
  float peak = peaks[r];
  for (int j = 0; j < kTile; ++j) peak = scores[r][j] > peak ? scores[r][j] : peak;
  if (peak == -INFINITY) return;
  const float rescale = expf(peaks[r] - peak);
  float total = 0;
  for (int j = 0; j < kTile; ++j) {
    scores[r][j] = expf(scores[r][j] - peak);
    total += scores[r][j];
  }
  peaks[r] = peak;
  totals[r] = totals[r] * rescale + total;
  ScaleRow(sums[r], p->out->shape[2], rescale);
  RoundRow(scores[r], p->q->dtype, kTile);
  AddValues(sums[r], scores[r], values[0], kWidest, kTile, p->out->shape[2]);
}

/* A split's result for one row: its maximum, its denominator, and its sum. */
static float* Partial(const Params* p, int64_t split, int64_t token, int64_t head) {
  const int64_t index = (split * p->tokens + token) * p->heads + head;
  return (float*)p->workspace + index * (p->out->shape[2] + 2);
}

static void AttendSplit(const Params* p, const Block* b, int64_t split, int64_t splits) {
  const int64_t first_tile = b->begin / kTile;
  const int64_t end_tile = (b->end + kTile - 1) / kTile;
  const int64_t each = (Max(end_tile - first_tile, 0) + splits - 1) / splits;
  const int64_t begin = first_tile + split * each;
  for (int r = 0; r < b->rows; ++r) {
    ClearRow(sums[r], p->out->shape[2]);
    peaks[r] = -INFINITY;
    totals[r] = 0;
  }
  for (int64_t tile = begin; tile < Min(begin + each, end_tile); ++tile) {
    const int64_t start = tile * kTile;
    int seen[kTile] = {0};
    for (int j = 0; j < kTile; ++j) LoadCached(p, b, p->k_cache, p->k_scale, start + j, keys[j]);
    for (int r = 0; r < b->rows; ++r) ScoreTile(p, b, r, start, seen);
    for (int j = 0; j < kTile; ++j) {
      LoadCached(p, b, p->v_cache, p->v_scale, start + j, values[j]);
      if (p->mask && !seen[j]) ClearRow(values[j], p->out->shape[2]);
    }
    for (int r = 0; r < b->rows; ++r) WeighTile(p, r);
  }
  for (int r = 0; r < b->rows; ++r) {
    float* partial = Partial(p, split, rows[r].token, rows[r].head);
    partial[0] = peaks[r];
    if (totals[r] == 0) continue;
    partial[1] = totals[r];
    for (int64_t i = 0; i < p->out->shape[2]; ++i) partial[2 + i] = sums[r][i];
  }
}

static void AttendBlock(const Params* p, Block* b, int64_t splits) {
  for (int r = 0; r < b->rows; ++r) {
    rows[r] = RowAt(p, b, b->first_row + r);
    const int64_t at = rows[r].token * p->q->strides[0] + rows[r].head * p->q->strides[1];
    LoadRow(queries[r], p->q->data, p->q->dtype, at, p->q->shape[2], 1);
  }
  b->begin = rows[0].begin;
  b->end = rows[b->rows - 1].end;
  for (int64_t split = 0; split < splits; ++split) AttendSplit(p, b, split, splits);
}

/* The sink is one more split, whose sum is zero. */
static void Merge(const Params* p, int64_t token, int64_t head, int64_t splits) {
  const int64_t width = p->out->shape[2];
  const float sink = p->sinks ? p->sinks[head] : -INFINITY;
  float peak = sink;
  for (int64_t i = 0; i < splits; ++i) peak = fmaxf(peak, Partial(p, i, token, head)[0]);
  float total = sink == peak ? 1 : expf(sink - peak);
  ClearRow(sums[0], width);
  for (int64_t i = 0; i < splits; ++i) {
    const float* partial = Partial(p, i, token, head);
    if (partial[0] == -INFINITY) continue;
    const float weight = expf(partial[0] - peak);
    total += weight * partial[1];
    AddValues(sums[0], &weight, partial + 2, 0, 1, width);
  }
  const float factor = HeadScale(p->v_scale, head / Group(p)) / total;
  const int64_t at = token * p->out->strides[0] + head * p->out->strides[1];
  StoreRow(p->out->data, p->out->dtype, at, sums[0], width, factor);
  p->lse[token * p->heads + head] = peak + logf(total);
}

int64_t WorkspaceBytes(const Params* p) {
  return SplitCount(p) * p->tokens * p->heads * (p->out->shape[2] + 2) * (int64_t)sizeof(float);
}

void Launch(const Params* p) {
  const int64_t splits = SplitCount(p);
  for (int64_t request = 0; request < p->requests; ++request) {
    const int64_t packed = (p->qo_indptr[request + 1] - p->qo_indptr[request]) * Group(p);
    Block b = {.request = request, .length = LengthOf(p, request)};
    for (b.kv_head = 0; b.kv_head < p->k_cache->shape[2]; ++b.kv_head) {
      for (b.first_row = 0; b.first_row < packed; b.first_row += kRows) {
        b.rows = Min(kRows, packed - b.first_row);
        AttendBlock(p, &b, splits);
      }
    }
  }
  for (int64_t token = 0; token < p->tokens; ++token) {
    for (int64_t head = 0; head < p->heads; ++head) Merge(p, token, head, splits);
  }
}
