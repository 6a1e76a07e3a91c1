// A batch as a scheduler describes it, and the fields that serving engines derive from it.
#pragma once

#include <map>
#include <set>

#include "emulator/case/case.h"

namespace lastbit {

struct Batch {
  std::vector<int64_t> seq_lens;  // The new tokens included. A padding row has 0.
  std::vector<int64_t> qo_indptr;
  int64_t page_size = 1;
  int64_t kernel_page_size = 1;  // What the page lists are remapped to. It divides `page_size`.
  std::optional<std::vector<int64_t>> block_table;
  int64_t table_width = 0;
  // Graph capture pads the batch to these sizes.
  int64_t padded_requests = 0;
  int64_t padded_tokens = 0;

  // Each of these adds the fields that depend on it.
  std::optional<int64_t> decode_threshold;
  std::optional<int64_t> max_prefill_keys;
  std::optional<int64_t> chunk_length;
  std::optional<int64_t> heads;
  int64_t head_multiple = 16;
  std::optional<int64_t> num_kv_splits;
  std::optional<int64_t> num_sms;
  // The engines' own fields that the case has, or with `all_fields` every one.
  std::set<std::string, std::less<>> engine_fields;

  int64_t Requests() const { return std::ssize(seq_lens); }
  int64_t Queries(int64_t request) const { return qo_indptr[request + 1] - qo_indptr[request]; }
  int64_t Context(int64_t request) const {
    return std::max<int64_t>(seq_lens[request] - Queries(request), 0);
  }
  // The leading requests with at most `decode_threshold` queries. The rest are prefills.
  int64_t Decodes() const;
};

// Checks shapes and ranges, but not whether the lengths fit the queries and the table.
Batch ResolveBatch(const Case& source);

inline constexpr int64_t kNoRequest = -1;

struct BatchField {
  std::vector<int64_t> values;
  std::vector<int64_t> requests;  // That each value belongs to, or kNoRequest.
  int64_t rows = 0;               // Nonzero for a matrix.

  void Add(int64_t request, int64_t value) {
    requests.push_back(request);
    values.push_back(value);
  }
  Tensor ToTensor() const;
};
using BatchFields = std::map<std::string, BatchField, std::less<>>;

// Every field that the batch determines. The table must hold each request's pages.
// `prefill_chunks`, if not empty, stands in for the greedy choice of chunks.
BatchFields DeriveFields(const Batch& batch, std::span<const int64_t> prefill_chunks = {});

}  // namespace lastbit
