#include "emulator/metadata/batch.h"

#include "emulator/attention/problem.h"
#include "emulator/case/arrays.h"
#include "emulator/case/limits.h"
#include "emulator/metadata/engine_fields.h"

namespace lastbit {
namespace {

// Keeps a small damaged file from asking for more memory than there is.
constexpr int64_t kMostEntries = int64_t{1} << 27;

int64_t PaddedLength(const Batch& batch, int64_t request) {
  return request < batch.Requests() ? batch.seq_lens[request] : 0;
}

int64_t SlotOf(const Batch& batch, int64_t request, int64_t position) {
  const int64_t column = position / batch.page_size;
  return batch.block_table.value()[request * batch.table_width + column] * batch.page_size +
         position % batch.page_size;
}

void AddPageLists(const Batch& batch, BatchFields& fields) {
  const int64_t size = batch.kernel_page_size;
  BatchField& offsets = fields["kv_indptr"];
  offsets.Add(kNoRequest, 0);
  fields["kv_last_page_len"];
  fields["padded_seq_lens"];
  for (int64_t request = 0; request < batch.padded_requests; ++request) {
    const int64_t length = PaddedLength(batch, request);
    offsets.Add(request, offsets.values.back() + CeilDivide(length, size));
    fields["kv_last_page_len"].Add(request, length == 0 ? 0 : (length - 1) % size + 1);
    fields["padded_seq_lens"].Add(request, length);
  }
  if (!batch.block_table) return;
  BatchField& pages = fields["kv_indices"];
  for (int64_t request = 0; request < batch.Requests(); ++request) {
    for (int64_t position = 0; position < batch.seq_lens[request]; position += size) {
      pages.Add(request, SlotOf(batch, request, position) / size);
    }
  }
  fields["kv_indices_capacity"].Add(
      kNoRequest, batch.padded_requests * batch.table_width * (batch.page_size / size));
}

void AddTokenFields(const Batch& batch, BatchFields& fields) {
  BatchField& positions = fields["positions"];
  BatchField slots;
  for (int64_t request = 0; request < batch.Requests(); ++request) {
    const bool padding = batch.seq_lens[request] == 0;
    for (int64_t i = 0; i < batch.Queries(request); ++i) {
      const int64_t position = padding ? 0 : batch.Context(request) + i;
      positions.Add(request, position);
      slots.Add(request, padding || !batch.block_table ? kNoKey : SlotOf(batch, request, position));
    }
  }
  while (std::ssize(slots.values) < batch.padded_tokens) slots.Add(kNoRequest, kNoKey);
  if (batch.block_table) fields["slot_mapping"] = slots;
}

void AddDecodeSplit(const Batch& batch, BatchFields& fields) {
  const int64_t decodes = batch.Decodes();
  const int64_t first_prefill = decodes < batch.Requests() ? decodes : kNoRequest;
  fields["num_decodes"].Add(first_prefill, decodes);
  fields["num_prefills"].Add(first_prefill, batch.Requests() - decodes);
  fields["num_decode_tokens"].Add(first_prefill, batch.qo_indptr[decodes]);
  fields["num_prefill_tokens"].Add(first_prefill,
                                   batch.qo_indptr.back() - batch.qo_indptr[decodes]);
}

// Whole requests, while their keys fit. One that never fits is a chunk of its own.
std::vector<int64_t> GreedyChunks(const Batch& batch) {
  std::vector<int64_t> starts = {batch.Decodes()};
  int64_t keys = 0;
  for (int64_t request = starts[0]; request < batch.Requests(); ++request) {
    keys += batch.seq_lens[request];
    if (keys <= batch.max_prefill_keys.value_or(keys) || request == starts.back()) continue;
    starts.push_back(request);
    keys = batch.seq_lens[request];
  }
  if (starts.back() < batch.Requests()) starts.push_back(batch.Requests());
  return starts;
}

// The keys of a chunk's requests lie one after another.
void AddIndexerSpans(const Batch& batch, std::span<const int64_t> chunks, BatchFields& fields) {
  BatchField& begins = fields["cu_seqlen_ks"];
  BatchField& ends = fields["cu_seqlen_ke"];
  for (const int64_t start : chunks) fields["prefill_chunk_indptr"].Add(kNoRequest, start);
  for (size_t chunk = 1; chunk < chunks.size(); ++chunk) {
    int64_t begin = 0;
    for (int64_t request = chunks[chunk - 1]; request < chunks[chunk]; ++request) {
      for (int64_t i = 0; i < batch.Queries(request); ++i) {
        begins.Add(request, begin);
        ends.Add(request,
                 begin + std::min(batch.Context(request) + i + 1, batch.seq_lens[request]));
      }
      begin += batch.seq_lens[request];
    }
  }
}

void AddContextChunks(const Batch& batch, BatchFields& fields) {
  const int64_t decodes = batch.Decodes();
  BatchField& contexts = fields["context_lens"];
  int64_t longest = 0;
  for (int64_t request = decodes; request < batch.Requests(); ++request) {
    contexts.Add(request, batch.Context(request));
    longest = std::max(longest, batch.Context(request));
  }
  if (!batch.chunk_length) return;
  BatchField& starts = fields["chunk_starts"];
  BatchField& lengths = fields["chunk_seq_lens"];
  starts.rows = lengths.rows = CeilDivide(longest, *batch.chunk_length);
  if (starts.rows * std::ssize(contexts.values) > kMostEntries) {
    Refuse("chunks of {} make more than {} entries", Count(*batch.chunk_length, "key"),
           kMostEntries);
  }
  for (int64_t start = 0; start < longest; start += *batch.chunk_length) {
    for (int64_t request = decodes; request < batch.Requests(); ++request) {
      starts.Add(request, start);
      lengths.Add(request,
                  std::clamp<int64_t>(batch.Context(request) - start, 0, *batch.chunk_length));
    }
  }
}

// If the heads divide the padded count, each is repeated in place. Otherwise the list is tiled.
void AddHeadPadding(int64_t heads, int64_t multiple, BatchFields& fields) {
  const int64_t padded = CeilDivide(heads, multiple) * multiple;
  const int64_t repeats = padded % heads == 0 ? padded / heads : 1;
  for (int64_t i = 0; i < padded; ++i) fields["head_map"].Add(kNoRequest, i / repeats % heads);
  for (int64_t head = 0; head < heads; ++head) fields["head_unmap"].Add(kNoRequest, head * repeats);
}

void AddSplitPlan(const Batch& batch, int64_t splits, BatchFields& fields) {
  BatchField& offsets = fields["kv_split_indptr"];
  BatchField& starts = fields["kv_split_starts"];
  BatchField& ends = fields["kv_split_ends"];
  offsets.Add(kNoRequest, 0);
  for (int64_t request = 0; request < batch.Requests(); ++request) {
    const int64_t length = batch.seq_lens[request];
    const int64_t each = CeilDivide(length, splits);
    int64_t start = 0;
    do {
      starts.Add(request, start);
      start = std::min(start + each, length);
      ends.Add(request, start);
    } while (start < length);
    offsets.Add(request, std::ssize(starts.values));
  }
}

// The workspace is shared by the requests that have a context, in whole pages.
int64_t ChunkLengthFor(const Batch& batch, int64_t workspace) {
  int64_t sharers = 0;
  for (int64_t request = batch.Decodes(); request < batch.Requests(); ++request) {
    sharers += batch.Context(request) > 0 ? 1 : 0;
  }
  const int64_t pages = workspace / std::max<int64_t>(sharers, 1) / batch.page_size;
  if (pages == 0) {
    Refuse("a 'workspace' of {} has no whole page for each of {} with a context",
           Count(workspace, "key"), Count(sharers, "request"));
  }
  return pages * batch.page_size;
}

// With `query_lens`, `qo_indptr` is a derived field. Otherwise only its padding for a graph is.
std::vector<int64_t> QueriesOfBatch(const Case& source, int64_t requests) {
  if (source.Find("query_lens") != nullptr) {
    std::vector<int64_t> offsets = {0};
    for (const int64_t count : ShapedIntegers(source, "query_lens", {requests}, "requests")) {
      if (count < 0 || count > kMostTokens) Refuse("tensor 'query_lens' holds {}", count);
      offsets.push_back(offsets.back() + count);
    }
    return offsets;
  }
  const Tensor* given = source.Find("qo_indptr");
  if (given == nullptr) return QueryOffsets(source, requests, requests);
  std::vector<int64_t> offsets =
      Offsets(source, "qo_indptr", given->Size() > requests + 1 ? kAny : requests, kAny);
  offsets.resize(requests + 1);
  return offsets;
}

}  // namespace

int64_t Batch::Decodes() const {
  int64_t count = 0;
  while (decode_threshold && count < Requests() && Queries(count) <= *decode_threshold) ++count;
  return count;
}

Batch ResolveBatch(const Case& source) {
  Batch batch;
  batch.seq_lens = ShapedIntegers(source, "seq_lens", {kAny}, "requests");
  int64_t keys = 0;
  for (const int64_t length : batch.seq_lens) {
    if (length < 0) Refuse("tensor 'seq_lens' holds the length {}", length);
    RequireAtMost(kMostKeys, {length}, "keys in a request");
    keys += length;
  }
  const int64_t requests = batch.Requests();
  batch.qo_indptr = QueriesOfBatch(source, requests);
  const int64_t tokens = batch.qo_indptr.back();
  if (tokens > kMostTokens)
    Refuse("the batch has {} tokens; lastbit takes {}", tokens, kMostTokens);
  batch.page_size = RequiredInteger(source, "page_size", 1, kMostKeys);
  batch.kernel_page_size =
      source.Integer("kernel_page_size", 1, batch.page_size).value_or(batch.page_size);
  if (batch.page_size % batch.kernel_page_size != 0) {
    Refuse("'kernel_page_size' is {}, which does not divide 'page_size', {}",
           batch.kernel_page_size, batch.page_size);
  }
  if (keys / batch.kernel_page_size > kMostEntries) {
    Refuse("the batch has {} keys, which make more than {} pages", keys, kMostEntries);
  }
  if (source.Find("block_table") != nullptr) {
    const Tensor table = Shaped(source, "block_table", {requests, kAny}, "requests, pages");
    batch.table_width = table.shape[1];
    batch.block_table = ReadIntegers(table, "block_table");
  }
  batch.padded_requests =
      source.Integer("padded_requests", requests, kMostTokens).value_or(requests);
  batch.padded_tokens = source.Integer("padded_tokens", tokens, kMostTokens).value_or(tokens);
  batch.decode_threshold = source.Integer("decode_threshold", 0, kMostTokens);
  batch.max_prefill_keys = source.Integer("max_prefill_keys", 1, INT32_MAX);
  batch.chunk_length = source.Integer("chunk_length", 1, INT32_MAX);
  if (const auto workspace = source.Integer("workspace", 1, INT32_MAX)) {
    if (batch.chunk_length) Refuse("give 'chunk_length' or 'workspace', not both");
    batch.chunk_length = ChunkLengthFor(batch, *workspace);
  }
  batch.heads = source.Integer("heads", 1, kMostHeads);
  batch.head_multiple =
      source.Integer("head_multiple", 1, kMostHeads).value_or(batch.head_multiple);
  batch.num_kv_splits = source.Integer("num_kv_splits", 1, 1 << 16);
  RequireAtMost(kMostEntries, {std::min(keys, requests * batch.num_kv_splits.value_or(1))},
                "splits");
  batch.num_sms = source.Integer("num_sms", 1, 1 << 16);
  const bool all_fields = source.Integer("all_fields", 0, 1) == 1;
  for (const std::string& name : EngineFieldNames()) {
    if (all_fields || source.Find(name) != nullptr) batch.engine_fields.insert(name);
  }
  return batch;
}

Tensor BatchField::ToTensor() const {
  const int64_t size = std::ssize(values);
  return TensorOfIntegers(rows > 0 ? Shape{rows, size / rows} : Shape{size}, values);
}

BatchFields DeriveFields(const Batch& batch, std::span<const int64_t> prefill_chunks) {
  BatchFields fields;
  AddPageLists(batch, fields);
  AddTokenFields(batch, fields);
  if (batch.decode_threshold) AddDecodeSplit(batch, fields);
  const std::vector<int64_t> greedy = GreedyChunks(batch);
  AddIndexerSpans(batch, prefill_chunks.empty() ? greedy : prefill_chunks, fields);
  AddContextChunks(batch, fields);
  if (batch.heads) AddHeadPadding(*batch.heads, batch.head_multiple, fields);
  if (batch.num_kv_splits) AddSplitPlan(batch, *batch.num_kv_splits, fields);
  AddEngineFields(batch, fields);
  return fields;
}

}  // namespace lastbit
