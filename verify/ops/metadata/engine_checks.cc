#include "verify/ops/metadata/engine_checks.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "emulator/case/arrays.h"
#include "emulator/metadata/engine_fields.h"

namespace lastbit {
namespace {

using FindingList = std::vector<MetadataFinding>;

int64_t ThresholdFor(const Batch& batch, std::string_view name) {
  if (!batch.decode_threshold) Refuse("'{}' cannot be checked without 'decode_threshold'", name);
  return *batch.decode_threshold;
}

MetadataFinding EntryFinding(const std::string& name, int64_t request, int64_t index,
                             std::optional<int64_t> found, std::string message) {
  return {name, request, index, found, std::nullopt, std::move(message)};
}

// Any order is right that has each request once, and no decode behind a prefill.
FindingList CheckBatchOrder(const Case& source, const Batch& batch, const std::string& name) {
  const int64_t threshold = ThresholdFor(batch, name);
  const std::vector<int64_t> order = ShapedIntegers(source, name, {batch.Requests()}, "requests");
  FindingList findings;
  std::vector<bool> placed(order.size());
  bool behind_prefill = false;
  for (int64_t i = 0; i < std::ssize(order); ++i) {
    const int64_t request = order[i];
    if (request < 0 || request >= batch.Requests() || placed[request]) {
      findings.push_back(EntryFinding(
          name, kNoRequest, i, request,
          Text("{}[{}] is {}, which is no request or is there twice", name, i, request)));
      continue;
    }
    placed[request] = true;
    const bool decode = batch.Queries(request) <= threshold;
    if (decode && behind_prefill) {
      findings.push_back(EntryFinding(name, request, i, request,
                                      Text("{}[{}] puts this decode behind a prefill", name, i)));
    }
    behind_prefill = behind_prefill || !decode;
  }
  return findings;
}

// Any schedule is right that starts at the first run of keys, never falls, and ends after the last.
// A processor stops only where it meets the next one's start, so each start must exist.
FindingList CheckSchedule(const Case& source, const Batch& batch, const std::string& name) {
  ThresholdFor(batch, name);
  const int64_t rows = batch.num_sms ? *batch.num_sms + 1 : kAny;
  const std::vector<int64_t> starts = ShapedIntegers(source, name, {rows, 2}, "processors + 1, 2");
  if (starts.size() < 4) Refuse("'{}' needs a row for each processor, and one more", name);
  const int64_t decodes = batch.Decodes();
  const int64_t padded = decodes == batch.Requests() ? batch.padded_requests : decodes;
  std::vector<int64_t> ends = {0};
  for (int64_t request = 0; request < padded; ++request) {
    const int64_t length = request < decodes ? batch.seq_lens[request] : 0;
    ends.push_back(ends.back() + CeilDivide(length, kScheduledKeys));
  }
  int64_t reached = 0;
  for (int64_t i = 0; i < std::ssize(starts); i += 2) {
    const int64_t request = starts[i];
    const int64_t run = starts[i + 1];
    const auto wrong = [&](std::string_view why) -> FindingList {
      return {EntryFinding(name, request >= 0 && request < decodes ? request : kNoRequest, i,
                           request,
                           Text("{}[{}] is ({}, {}), {}", name, i / 2, request, run, why))};
    };
    if (request < 0 || request > padded || run < 0 ||
        (run > 0 && (request == padded || run >= ends[request + 1] - ends[request]))) {
      return wrong(Text("but the batch has no such run of {} keys", kScheduledKeys));
    }
    const int64_t place = ends[request] + run;
    if (place < reached) return wrong("which lies before the row above");
    if ((i == 0 && place > 0) || (i + 2 == std::ssize(starts) && place < ends.back())) {
      return wrong("so keys are left out");
    }
    reached = place;
  }
  return {};
}

// Whether each entry is other than zero, in any type that a mask may have.
std::vector<bool> NonzeroEntries(const Tensor& stored, std::string_view name) {
  std::vector<bool> nonzero;
  if (FormatOf(stored.dtype) != nullptr) {
    for (const float value : ReadFloats(stored, name)) nonzero.push_back(value != 0);
  } else if (ElementSize(stored.dtype) == 1) {
    const Tensor bytes = Contiguous(stored);
    for (int64_t i = 0; i < bytes.Size(); ++i) nonzero.push_back(bytes.data[i] != std::byte{0});
  } else {
    for (const int64_t value : ReadIntegers(stored, name)) nonzero.push_back(value != 0);
  }
  return nonzero;
}

// Ascend's operators cut each block's causal mask from one square, whatever the lengths.
FindingList CheckCausalMask(const Case& source, const std::string& name) {
  const Tensor& mask = source.Require(name);
  if (mask.Rank() != 2 || mask.shape[0] != mask.shape[1]) Refuse("'{}' must be square", name);
  const int64_t side = mask.shape[0];
  const std::vector<bool> hidden = NonzeroEntries(mask, name);
  for (int64_t i = 0; i < std::ssize(hidden); ++i) {
    if (hidden[i] == (i % side > i / side)) continue;
    return {EntryFinding(
        name, kNoRequest, i, std::nullopt,
        Text("{}[{}, {}] {}", name, i / side, i % side,
             hidden[i] ? "hides a key that its query sees" : "is 0, so a query sees a later key"))};
  }
  return {};
}

// Each token's row is the table's row at its position. Rows of padding may hold anything.
FindingList CheckLookup(const Case& source, const Batch& batch, const BatchField& positions,
                        const std::string& name) {
  const std::string table_name = name + "_cache";
  if (source.Find(table_name) == nullptr) {
    Refuse("'{}' cannot be checked without '{}'", name, table_name);
  }
  const Tensor table = Shaped(source, table_name, {kAny, kAny}, "positions, width");
  const int64_t width = table.shape[1];
  const Tensor& stored = source.Require(name);
  const int64_t tokens = std::ssize(positions.values);
  if (width == 0 || stored.Rank() < 2 || stored.shape[0] < tokens ||
      stored.Size() != stored.shape[0] * width) {
    Refuse("'{}' needs a row as wide as those of '{}' for each of {}", name, table_name,
           Count(tokens, "token"));
  }
  const std::vector<float> right = ReadFloats(table, table_name);
  const std::vector<float> given = ReadFloats(stored, name);
  FindingList findings;
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t request = positions.requests[token];
    const int64_t position = positions.values[token];
    if (batch.seq_lens[request] == 0) continue;
    if (position >= table.shape[0]) {
      findings.push_back({table_name, request, std::nullopt, table.shape[0], position + 1,
                          Text("{} has {}, but token {} is at position {}", table_name,
                               Count(table.shape[0], "row"), token, position)});
    } else if (!std::ranges::equal(std::span(given).subspan(token * width, width),
                                   std::span(right).subspan(position * width, width))) {
      findings.push_back(
          EntryFinding(name, request, token * width, std::nullopt,
                       Text("{}[{}] is not {}[{}]", name, token, table_name, position)));
    }
  }
  return findings;
}

// `right` is what the batch's own requests need. Padding rows may have queries of their own, up to
// `most` each.
FindingList CheckQueryEnds(const Case& source, const std::string& name, const BatchField& right,
                           int64_t most) {
  const std::vector<int64_t> given = ShapedIntegers(source, name, {kAny}, "requests");
  const int64_t size = std::ssize(right.values);
  if (std::ssize(given) < size) {
    return {{name, right.requests[given.size()], std::nullopt, std::ssize(given), size,
             Text("{} has a length of {}, but needs {}", name, given.size(), size)}};
  }
  FindingList findings;
  int64_t before = 0;
  for (int64_t i = 0; i < std::ssize(given); ++i) {
    const int64_t least = i < size ? right.values[i] : before;
    const bool fits = given[i] >= least && given[i] <= least + (i < size ? 0 : most);
    before = fits ? given[i] : least;
    if (fits) continue;
    const std::string range = i < size ? "" : Text(" to {} in a padding row", least + most);
    findings.push_back({name, i < size ? right.requests[i] : kNoRequest, i, given[i], least,
                        Text("{}[{}] is {}, but should be {}{}", name, i, given[i], least, range)});
  }
  return findings;
}

FindingList CheckQueryOffsets(const Case& source, const Batch& batch, const std::string& name) {
  BatchField right;
  int64_t most = 1;
  right.Add(kNoRequest, 0);
  for (int64_t request = 0; request < batch.Requests(); ++request) {
    right.Add(request, batch.qo_indptr[request + 1]);
    most = std::max(most, batch.Queries(request));
  }
  // One padding row may also take all the tokens that a graph adds.
  return CheckQueryEnds(source, name, right,
                        std::max(most, batch.padded_tokens - batch.qo_indptr.back()));
}

}  // namespace

std::optional<FindingList> CheckByRule(const Case& source, const Batch& batch,
                                       const BatchFields& built, const std::string& name) {
  constexpr int64_t kMostDecodeQueries = 16;  // Of Ascend's operator.
  if (name == "batch_order") return CheckBatchOrder(source, batch, name);
  if (name == "schedule_metadata") return CheckSchedule(source, batch, name);
  if (name == "attn_mask") return CheckCausalMask(source, name);
  if (name == "cos" || name == "sin") {
    return CheckLookup(source, batch, built.at("positions"), name);
  }
  if (name == "qo_indptr") return CheckQueryOffsets(source, batch, name);
  if (name != "actual_seq_lengths_q") return std::nullopt;
  ThresholdFor(batch, name);
  return CheckQueryEnds(source, name, built.at(name), kMostDecodeQueries);
}

}  // namespace lastbit
