// An indexer call with its layout resolved into "the keys that this token sees":
//   logit[token][key] = scale[key] * sum over heads of weight * max(0, query . key)
#pragma once

#include "emulator/case/case.h"
#include "emulator/case/row_source.h"

namespace lastbit {

// The columns of a row of logits that count. A top-k position is relative to `begin`.
struct KeySpan {
  int64_t begin = 0;
  int64_t end = 0;
  int64_t request = 0;  // Whose row of the block table maps the columns; 0 without one.

  int64_t Length() const { return end - begin; }
};

// From `cu_seqlen_ks` and `cu_seqlen_ke`, or else from `seq_lens`. Each lies within `columns`.
std::vector<KeySpan> ResolveSpans(const Case& source, int64_t tokens, int64_t columns);

// The paged `kv_cache`, as [pages, page_size, width + 4] bytes. A page is planar: all its keys,
// then all their fp32 scales.
Tensor PlanarCache(const Case& source, int width);
RowPart PlanarRows(const Tensor& cache, const Format& format);

struct IndexerProblem {
  int64_t tokens = 0;
  int heads = 0;
  int width = 0;
  int64_t columns = 0;  // Of a row of logits.
  Format operands = kE4m3;
  Format out_format = kFp32;
  std::vector<float> queries;  // [tokens][heads][width]
  std::vector<float> weights;  // [tokens][heads]
  std::vector<KeySpan> spans;

  RowAddresses keys;      // By slot.
  RowAddresses scales;    // One fp32 value a slot.
  int64_t page_size = 0;  // 0 if a column is its own slot.
  int64_t table_width = 0;
  std::vector<int64_t> block_table;

  // Fills `values` with a key's elements, and returns its scale. Refuses NaN and infinity.
  float ReadKey(const KeySpan& span, int64_t column, std::span<float> values) const;

  const float* Query(int64_t token, int head) const {
    return &queries[(token * heads + head) * width];
  }
  // The multiply-accumulates of each token, for ForEachTask.
  std::vector<int64_t> Costs() const;
};

// The case needs no outputs.
IndexerProblem ResolveIndexer(const Case& source);

}  // namespace lastbit
