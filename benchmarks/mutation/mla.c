/* Split-KV MLA, dense or over top-k lists. A schedule deals the batch's tiles evenly among the
 * processors, and a second pass merges the sequences that it cut. Scores are in base 2. */
#include <math.h>

#include "runtime.h"

const LastbitCapability kCapability = {
    .version = LASTBIT_KERNEL_VERSION,
    .memory = LASTBIT_MEMORY_HOST,
    .op = "mla_attention",
    .parameters =
        "q,kv_cache,kv_scale,kv_format,block_table,seq_lens,qo_indptr,topk_indices,topk_length,"
        "sinks,sm_scale,causal,out,lse",
    .dtypes = "bf16",
    .kv_formats = "bf16,e4m3,fp8_ds_mla",
    .features = "strides",
};

enum { kLatent = 512, kRope = 64, kWidth = kLatent + kRope, kGroup = 128 };
enum { kTile = 32, kRows = 16, kProcessors = 12, kFewestTiles = 2 };
static const float kLog2e = 1.44269504F;

/* A request, or with top-k lists one token. */
typedef struct Sequence {
  int64_t index, first_token, tokens, length;
} Sequence;

/* A block's shared memory. */
static float queries[kRows][kWidth], keys[kTile][kWidth], sums[kRows][kLatent];
static float peaks[kRows], totals[kRows];
static int valid[kTile];

/* Mutants start here. */

static int64_t SequenceCount(const Params* p) { return p->topk_indices ? p->tokens : p->requests; }

static Sequence SequenceAt(const Params* p, int64_t index) {
  Sequence s = {.index = index};
  if (p->topk_indices) {
    s.first_token = index;
    s.tokens = 1;
    s.length = p->topk_length ? p->topk_length[index] : p->topk;
  } else {
    s.first_token = p->qo_indptr[index];
    s.tokens = p->qo_indptr[index + 1] - s.first_token;
    s.length = p->seq_lens[index];
  }
  return s;
}

static int64_t TileCount(int64_t length) { return (length + kTile - 1) / kTile; }

static int64_t MostRows(const Params* p) {
  int64_t tokens = 0;
  for (int64_t i = 0; i < SequenceCount(p); ++i) tokens = Max(tokens, SequenceAt(p, i).tokens);
  return tokens * p->heads;
}

static void LoadKey(const Params* p, int64_t slot, float* key) {
  const LastbitTensor* cache = p->kv_cache;
  const int64_t page_size = cache->shape[1];
  const int64_t at = slot / page_size * cache->strides[0] + slot % page_size * cache->strides[1];
  if (cache->dtype != LASTBIT_UINT8) {
    LoadRow(key, cache->data, cache->dtype, at, kWidth, 1);
    return;
  }
  const uint8_t* bytes = (const uint8_t*)cache->data + at;
  const float* scales = (const float*)(bytes + kLatent);
  for (int group = 0; group < kLatent / kGroup; ++group) {
    LoadRow(key + group * kGroup, bytes, LASTBIT_E4M3, group * kGroup, kGroup, scales[group]);
  }
  LoadRow(key + kLatent, scales + kLatent / kGroup, LASTBIT_BF16, 0, kRope, 1);
}

static int64_t SlotOf(const Params* p, const Sequence* s, int64_t position) {
  if (position >= s->length) return -1;
  if (p->topk_indices) return p->topk_indices[s->index * p->topk + position];
  const int64_t page_size = p->kv_cache->shape[1];
  const int64_t page = p->block_table[s->index * p->table_width + position / page_size];
  return page * page_size + position % page_size;
}

/* Returns whether the tile has any key. */
static int LoadTile(const Params* p, const Sequence* s, int64_t tile) {
  int any = 0;
  for (int j = 0; j < kTile; ++j) {
    const int64_t slot = SlotOf(p, s, tile * kTile + j);
    valid[j] = slot >= 0;
    any = any || valid[j];
    if (valid[j]) {
      LoadKey(p, slot, keys[j]);
    } else {
      ClearRow(keys[j], kWidth);
    }
  }
  return any;
}

static float CacheScale(const Params* p) {
  return p->kv_scale && p->kv_cache->dtype == LASTBIT_E4M3 ? p->kv_scale[0] : 1;
}

/* The row sees the tile's first `visible` positions. */
static void AttendTile(const Params* p, int row, int64_t visible) {
  const float scale = p->sm_scale * CacheScale(p) * kLog2e;
  float weights[kTile];
  MultiplyKeys(weights, queries[row], keys[0], kWidth, kTile, kWidth);
  float peak = peaks[row];
  for (int j = 0; j < kTile; ++j) {
    weights[j] = valid[j] && j < visible ? weights[j] * scale : -INFINITY;
    peak = fmaxf(peak, weights[j]);
  }
  const float origin = peak == -INFINITY ? 0 : peak;
  if (peak > peaks[row]) {
    const float rescale = exp2f(peaks[row] - origin);
    totals[row] *= rescale;
    ScaleRow(sums[row], kLatent, rescale);
  }
  peaks[row] = peak;
  for (int j = 0; j < kTile; ++j) {
    weights[j] = exp2f(weights[j] - origin);
    totals[row] += weights[j];
  }
  RoundRow(weights, LASTBIT_BF16, kTile);
  AddValues(sums[row], weights, keys[0], kWidth, kTile, kLatent);
}

/* `mean` is the output and `lse` its base-2 LSE, both before the sink. */
static void Finish(const Params* p, const Sequence* s, int64_t row, const float* mean, float lse) {
  const int64_t token = s->first_token + row / p->heads;
  const int64_t head = row % p->heads;
  float share = 1;
  lse /= kLog2e;
  if (p->sinks && p->sinks[head] > -INFINITY) {
    const float sink = p->sinks[head];
    share = 1 / (1 + expf(sink - lse));
    lse = fmaxf(lse, sink) + log1pf(expf(-fabsf(sink - lse)));
  }
  const int64_t at = token * p->out->strides[0] + head * p->out->strides[1];
  StoreRow(p->out->data, LASTBIT_BF16, at, mean, kLatent, share * CacheScale(p));
  p->lse[token * p->heads + head] = lse;
}

/* A split's result for one row: its output, and then its LSE. */
static float* Partial(const Params* p, int64_t split, int64_t row) {
  return (float*)p->workspace + (row * kProcessors + split) * (kLatent + 1);
}

/* The tiles from `begin` to `end`. A `split` of -1 is the only one. */
static void AttendSplit(const Params* p, const Sequence* s, int64_t begin, int64_t end,
                        int64_t split) {
  for (int64_t first = 0; first < s->tokens * p->heads; first += kRows) {
    const int rows = (int)Min(kRows, s->tokens * p->heads - first);
    for (int r = 0; r < rows; ++r) {
      const int64_t token = s->first_token + (first + r) / p->heads;
      const int64_t at = token * p->q->strides[0] + (first + r) % p->heads * p->q->strides[1];
      LoadRow(queries[r], p->q->data, LASTBIT_BF16, at, kWidth, 1);
      ClearRow(sums[r], kLatent);
      peaks[r] = -INFINITY;
      totals[r] = 0;
    }
    for (int64_t tile = end - 1; tile >= begin; --tile) {
      if (!LoadTile(p, s, tile)) continue;
      for (int r = 0; r < rows; ++r) {
        const int64_t later = p->causal ? s->tokens - 1 - (first + r) / p->heads : 0;
        AttendTile(p, r, s->length - later - tile * kTile);
      }
    }
    for (int r = 0; r < rows; ++r) {
      const float lse = totals[r] > 0 ? peaks[r] + log2f(totals[r]) : -INFINITY;
      ScaleRow(sums[r], kLatent, totals[r] > 0 ? 1 / totals[r] : 0);
      if (split < 0) {
        Finish(p, s, first + r, sums[r], lse);
        continue;
      }
      float* partial = Partial(p, split, first + r);
      for (int i = 0; i < kLatent; ++i) partial[i] = sums[r][i];
      partial[kLatent] = lse;
    }
  }
}

static void Merge(const Params* p, const Sequence* s, int64_t splits) {
  for (int64_t row = 0; row < s->tokens * p->heads; ++row) {
    float peak = -INFINITY;
    for (int64_t i = 0; i < splits; ++i) peak = fmaxf(peak, Partial(p, i, row)[kLatent]);
    if (peak == -INFINITY) peak = 0;
    float total = 0;
    ClearRow(sums[0], kLatent);
    for (int64_t i = 0; i < splits; ++i) {
      const float weight = exp2f(Partial(p, i, row)[kLatent] - peak);
      total += weight;
      AddValues(sums[0], &weight, Partial(p, i, row), 0, 1, kLatent);
    }
    if (total != 0) ScaleRow(sums[0], kLatent, 1 / total);
    Finish(p, s, row, sums[0], peak + log2f(total));
  }
}

int64_t WorkspaceBytes(const Params* p) {
  return MostRows(p) * kProcessors * (kLatent + 1) * (int64_t)sizeof(float);
}

void Launch(const Params* p) {
  int64_t all_tiles = 0;
  for (int64_t i = 0; i < SequenceCount(p); ++i) all_tiles += TileCount(SequenceAt(p, i).length);
  const int64_t share = Max((all_tiles + kProcessors - 1) / kProcessors, kFewestTiles);
  int64_t room = share;
  for (int64_t i = 0; i < SequenceCount(p); ++i) {
    const Sequence s = SequenceAt(p, i);
    const int64_t tiles = TileCount(s.length);
    const int whole = tiles <= room;
    int64_t splits = 0;
    int64_t begin = 0;
    do {
      const int64_t end = Min(begin + room, tiles);
      AttendSplit(p, &s, begin, end, whole ? -1 : splits);
      room -= end - begin;
      if (room == 0) room = share;
      begin = end;
      ++splits;
    } while (begin < tiles);
    if (!whole) Merge(p, &s, splits);
  }
}
