#include "emulator/metadata/engine_fields.h"

#include <algorithm>
#include <numeric>

#include "emulator/case/arrays.h"
#include "emulator/case/limits.h"

namespace lastbit {
namespace {

void AddIndexerChunks(const Batch& batch, std::span<const int64_t> chunks, BatchFields& fields) {
  BatchField& offsets = fields["indexer_cu_seq_lens"];
  BatchField& totals = fields["total_seq_lens"];
  BatchField& starts = fields["token_start"];
  BatchField& ends = fields["token_end"];
  for (size_t chunk = 1; chunk < chunks.size(); ++chunk) {
    const int64_t first = chunks[chunk - 1];
    offsets.Add(first, 0);
    for (int64_t request = first; request < chunks[chunk]; ++request) {
      offsets.Add(request, offsets.values.back() + batch.seq_lens[request]);
    }
    totals.Add(first, offsets.values.back());
    starts.Add(first, batch.qo_indptr[first]);
    ends.Add(first, batch.qo_indptr[chunks[chunk]]);
  }
}

void AddDecodeFields(const Batch& batch, BatchFields& fields) {
  BatchField& lengths = fields["decode_lens"];
  BatchField& ends = fields["actual_seq_lengths_q"];
  bool uneven = false;
  for (int64_t request = 0, decodes = batch.Decodes(); request < decodes; ++request) {
    lengths.Add(request, batch.Queries(request));
    ends.Add(request, batch.qo_indptr[request + 1]);
    uneven = uneven || batch.Queries(request) != batch.Queries(0);
  }
  fields["requires_padding"].Add(kNoRequest, uneven ? 1 : 0);

  std::vector<int64_t> order(batch.Requests());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.end(), [&](int64_t request) {
    return batch.Queries(request) <= batch.decode_threshold;
  });
  BatchField& reordered = fields["batch_order"];
  for (const int64_t request : order) reordered.Add(request, request);
}

// Each processor starts at a request and a run of its keys, and stops where the next one starts.
void AddSchedule(const Batch& batch, int64_t processors, BatchField& schedule) {
  std::vector<int64_t> ends = {0};
  const int64_t decodes = batch.Decodes();
  for (int64_t request = 0; request < decodes; ++request) {
    ends.push_back(ends.back() + CeilDivide(batch.seq_lens[request], kScheduledKeys));
  }
  schedule.rows = processors + 1;
  for (int64_t processor = 0; processor <= processors; ++processor) {
    const int64_t run = ends.back() * processor / processors;
    const int64_t request = std::ranges::upper_bound(ends, run) - ends.begin() - 1;
    schedule.Add(kNoRequest, request);
    schedule.Add(kNoRequest, run - ends[request]);
  }
}

void AddPrefillFields(const Batch& batch, const BatchField& positions, BatchFields& fields) {
  const int64_t decodes = batch.Decodes();
  BatchField& offsets = fields["prefill_qo_indptr"];
  BatchField& lengths = fields["prefill_seq_lens"];
  offsets.Add(kNoRequest, 0);
  for (int64_t request = decodes; request < batch.Requests(); ++request) {
    offsets.Add(request, batch.qo_indptr[request + 1] - batch.qo_indptr[decodes]);
    lengths.Add(request, batch.seq_lens[request]);
  }
  BatchField& own = fields["prefill_positions"];
  for (int64_t token = batch.qo_indptr[decodes]; token < batch.qo_indptr.back(); ++token) {
    own.Add(positions.requests[token], positions.values[token]);
  }
}

void AddChunkTotals(const BatchField& lengths, BatchFields& fields) {
  BatchField& offsets = fields["chunk_cu_seq_lens"];
  BatchField& totals = fields["chunk_seq_tot"];
  BatchField& longest = fields["chunk_max_seq_lens"];
  offsets.rows = lengths.rows;
  for (int64_t chunk = 0; chunk < lengths.rows; ++chunk) {
    const int64_t width = std::ssize(lengths.values) / lengths.rows;
    int64_t most = 0;
    offsets.Add(kNoRequest, 0);
    for (int64_t i = chunk * width; i < (chunk + 1) * width; ++i) {
      offsets.Add(lengths.requests[i], offsets.values.back() + lengths.values[i]);
      most = std::max(most, lengths.values[i]);
    }
    totals.Add(kNoRequest, offsets.values.back());
    longest.Add(kNoRequest, most);
  }
}

// Entries that no key needs are 0.
void AddKernelTable(const Batch& batch, std::span<const int64_t> table, BatchField& remapped) {
  constexpr int64_t kLargestTable = int64_t{1} << 27;
  const int64_t ratio = batch.page_size / batch.kernel_page_size;
  RequireAtMost(kLargestTable, {std::ssize(table), ratio}, "entries of 'kernel_block_table'");
  remapped.rows = batch.Requests();
  for (int64_t request = 0; request < batch.Requests(); ++request) {
    for (int64_t column = 0; column < batch.table_width * ratio; ++column) {
      const bool used = column * batch.kernel_page_size < batch.seq_lens[request];
      const int64_t page = table[request * batch.table_width + column / ratio];
      remapped.Add(request, used ? page * ratio + column % ratio : 0);
    }
  }
}

}  // namespace

const std::vector<std::string>& EngineFieldNames() {
  // clang-format off
  static const std::vector<std::string> kNames = {
      "indexer_cu_seq_lens", "total_seq_lens", "token_start", "token_end",
      "decode_lens", "requires_padding", "schedule_metadata",
      "kernel_block_table",
      "batch_order", "actual_seq_lengths_q",
      "prefill_qo_indptr", "prefill_seq_lens", "prefill_positions",
      "chunk_cu_seq_lens", "chunk_seq_tot", "chunk_max_seq_lens",
      "attn_mask", "cos", "sin"};
  // clang-format on
  return kNames;
}

void AddEngineFields(const Batch& batch, BatchFields& fields) {
  if (batch.engine_fields.empty()) return;
  BatchFields own;
  AddIndexerChunks(batch, fields.at("prefill_chunk_indptr").values, own);
  AddPrefillFields(batch, fields.at("positions"), own);
  if (batch.chunk_length) AddChunkTotals(fields.at("chunk_seq_lens"), own);
  if (batch.decode_threshold) AddDecodeFields(batch, own);
  if (batch.decode_threshold && batch.num_sms) {
    AddSchedule(batch, *batch.num_sms, own["schedule_metadata"]);
  }
  if (batch.block_table && batch.engine_fields.contains("kernel_block_table")) {
    AddKernelTable(batch, *batch.block_table, own["kernel_block_table"]);
  }
  for (auto& [name, field] : own) {
    if (batch.engine_fields.contains(name)) fields[name] = std::move(field);
  }
}

}  // namespace lastbit
