#include "verify/ops/metadata/check.h"

#include <algorithm>
#include <map>
#include <set>

#include "emulator/case/arrays.h"
#include "emulator/metadata/engine_fields.h"
#include "verify/ops/metadata/engine_checks.h"

namespace lastbit {
namespace {

using Integers = std::vector<int64_t>;

// What the batch must state for a field to be derived, where that is optional.
std::string_view Requirement(std::string_view field) {
  if (field.starts_with("num_") || field == "decode_lens" || field == "requires_padding") {
    return "decode_threshold";
  }
  if (field.starts_with("chunk_")) return "chunk_length' or 'workspace";
  return field.starts_with("head_") ? "heads" : "block_table";
}

class Checker {
 public:
  explicit Checker(const Case& source) : source_(source), batch_(ResolveBatch(source)) {}

  MetadataReport Run() {
    CheckBatch();
    if (!report_.findings.empty()) return report_;
    report_.built = DeriveFields(batch_, ValidPrefillChunks());
    const Tensor* offsets = source_.Find("qo_indptr");
    if (offsets != nullptr &&
        (source_.Find("query_lens") != nullptr || offsets->Size() > batch_.Requests() + 1)) {
      report_.checked.emplace_back("qo_indptr");
      CheckedByRule("qo_indptr");
    }
    for (const std::string& name : FieldNames()) {
      if (source_.Find(name) == nullptr) continue;
      report_.checked.push_back(name);
      if (name.starts_with("kv_split_") || name == "prefill_chunk_indptr") continue;
      if (CheckedByRule(name)) continue;
      const auto built = report_.built.find(name);
      if (built == report_.built.end()) {
        Refuse("'{}' cannot be checked without '{}'", name, Requirement(name));
      }
      if (!name.starts_with("head_")) CheckField(name, built->second);
    }
    CheckSlotsDiffer();
    CheckHeads();
    CheckSplits();
    return report_;
  }

 private:
  Integers Read(std::string_view name) const { return ReadIntegers(source_.Require(name), name); }

  void Add(MetadataFinding finding) {
    if (seen_.emplace(finding.field, finding.request).second) {
      report_.findings.push_back(std::move(finding));
    }
  }

  bool CheckedByRule(const std::string& name) {
    const auto findings = CheckByRule(source_, batch_, report_.built, name);
    if (!findings) return false;
    for (const MetadataFinding& finding : *findings) Add(finding);
    return true;
  }

  void Wrong(const std::string& field, int64_t request, int64_t index, int64_t found,
             int64_t expected, std::string_view why = "") {
    if (seen_.contains({field, request})) return;
    Add({field, request, index, found, expected,
         Text("{}[{}] is {}, but should be {}{}", field, index, found, expected, why)});
  }

  void WrongSize(const std::string& field, int64_t request, int64_t found, int64_t expected) {
    Add({field, request, std::nullopt, found, expected,
         Text("{} has a length of {}, but needs {}", field, found, expected)});
  }

  void CheckBatch() {
    for (int64_t request = 0; request < batch_.Requests(); ++request) {
      const int64_t length = batch_.seq_lens[request];
      if (length > 0 && length < batch_.Queries(request)) {
        Wrong("seq_lens", request, request, length, batch_.Queries(request),
              " or more: a length includes the request's queries");
      }
      if (!batch_.block_table) continue;
      const int64_t pages = CeilDivide(length, batch_.page_size);
      if (pages > batch_.table_width) {
        Add({"block_table", request, std::nullopt, batch_.table_width, pages,
             Text("block_table has {}, but {} need {}", Count(batch_.table_width, "column"),
                  Count(length, "key"), pages)});
      }
      for (int64_t i = 0; i < std::min(pages, batch_.table_width); ++i) {
        const int64_t index = request * batch_.table_width + i;
        const int64_t page = (*batch_.block_table)[index];
        if (page >= 0 && page <= INT32_MAX) continue;
        Add({"block_table", request, index, page, std::nullopt,
             Text("block_table[{}, {}] is {}, but is in use", request, i, page)});
      }
    }
  }

  // Any cut into runs of whole requests is right if each run's keys fit, or it is one request.
  Integers ValidPrefillChunks() {
    const std::string name = "prefill_chunk_indptr";
    if (source_.Find(name) == nullptr) return {};
    Integers starts = Read(name);
    if (starts.empty()) {
      WrongSize(name, kNoRequest, 0, 1);
      return {};
    }
    if (starts.front() != batch_.Decodes()) Wrong(name, kNoRequest, 0, starts[0], batch_.Decodes());
    if (starts.back() != batch_.Requests()) {
      Wrong(name, kNoRequest, std::ssize(starts) - 1, starts.back(), batch_.Requests());
    }
    if (!std::is_sorted(starts.begin(), starts.end())) {
      Add({name, kNoRequest, {}, {}, {}, name + " falls"});
    }
    if (!report_.findings.empty()) return {};
    const int64_t limit = batch_.max_prefill_keys.value_or(INT64_MAX);
    for (int64_t chunk = 1; chunk < std::ssize(starts); ++chunk) {
      int64_t keys = 0;
      for (int64_t request = starts[chunk - 1]; request < starts[chunk]; ++request) {
        keys += batch_.seq_lens[request];
        if (keys <= limit || request == starts[chunk - 1]) continue;
        Wrong(name, request, chunk, starts[chunk], request, Text(": a chunk holds {} keys", limit));
        break;
      }
    }
    return starts;
  }

  // What graph capture leaves in a row beyond the batch, if the field is padded at all.
  static std::optional<int64_t> Padding(std::string_view name, const BatchField& right) {
    if (name == "kv_indptr") return right.values.back();
    if (name == "slot_mapping") return -1;
    if (name == "padded_seq_lens") return 0;
    return std::nullopt;
  }

  // Some entries are never read, and may hold more than one value.
  bool Tolerates(std::string_view name, int64_t request, int64_t index, int64_t value) const {
    const bool empty =
        request >= batch_.Requests() || (request >= 0 && batch_.seq_lens[request] == 0);
    if (name == "kv_last_page_len") return empty && value >= 0 && value <= batch_.kernel_page_size;
    if (name.ends_with("positions")) return empty;
    if (name == "kernel_block_table") {
      const int64_t width = batch_.table_width * (batch_.page_size / batch_.kernel_page_size);
      return index % width * batch_.kernel_page_size >= batch_.seq_lens[request];
    }
    return name == "chunk_starts" && value >= 0 &&
           report_.built.at("chunk_seq_lens").values[index] == 0;
  }

  void CheckField(const std::string& name, const BatchField& right) {
    const Integers given = Read(name);
    const int64_t size = std::ssize(right.values);
    if (name == "kv_indices_capacity") return CheckCapacity(given);
    // Buffers that are allocated once may be longer than what is in use.
    const bool buffer = name == "kv_indices" || name == "kv_last_page_len" || name == "positions";
    const std::optional<int64_t> padding = Padding(name, right);
    if (std::ssize(given) < size) {
      WrongSize(name, right.requests[given.size()], std::ssize(given), size);
    } else if (std::ssize(given) > size && !buffer && !padding) {
      WrongSize(name, kNoRequest, std::ssize(given), size);
    }
    for (int64_t i = 0; i < std::min(size, std::ssize(given)); ++i) {
      const int64_t request = right.requests[i];
      if (given[i] == right.values[i] || Tolerates(name, request, i, given[i])) continue;
      const bool whole = name == "context_lens" && given[i] == batch_.seq_lens[request];
      Wrong(name, request, i, given[i], right.values[i],
            whole ? ": whole lengths, as vllm-ascend keeps under this name, are 'prefill_seq_lens'"
                  : "");
    }
    for (int64_t i = size; padding && i < std::ssize(given); ++i) {
      if (given[i] != *padding) Wrong(name, kNoRequest, i, given[i], *padding, " in a padding row");
    }
  }

  void CheckCapacity(const Integers& given) {
    const std::string name = "kv_indices_capacity";
    if (given.size() != 1) Refuse("'{}' must be one number", name);
    const BatchField& indices = report_.built.at("kv_indices");
    const int64_t needed = std::ssize(indices.values);
    if (given[0] >= needed) return;
    const int64_t full = report_.built.at(name).values[0];
    Add({name, given[0] < 0 ? kNoRequest : indices.requests[given[0]], 0, given[0], full,
         Text("{} is {}, but this batch needs {} entries, and a full table {}", name, given[0],
              needed, full)});
  }

  // Requests may share the pages that they read, but not a slot that they write.
  void CheckSlotsDiffer() {
    const std::string name = "slot_mapping";
    if (source_.Find(name) == nullptr) return;
    const BatchField& slots = report_.built.at(name);
    std::map<int64_t, int64_t> writers;
    for (int64_t i = 0; i < std::ssize(slots.values); ++i) {
      const int64_t slot = slots.values[i];
      if (slot < 0) continue;
      const auto [writer, is_first] = writers.emplace(slot, slots.requests[i]);
      if (is_first) continue;
      Add({name, slots.requests[i], i, slot, std::nullopt,
           Text("block_table sends token {} to slot {}, which request {} also writes", i, slot,
                writer->second)});
    }
  }

  // Any padding is right if its inverse finds each head again.
  void CheckHeads() {
    if (source_.Find("head_map") == nullptr && source_.Find("head_unmap") == nullptr) return;
    const Integers& usual = report_.built.at("head_map").values;
    const int64_t heads = batch_.heads.value_or(0);
    const Integers map = source_.Find("head_map") != nullptr ? Read("head_map") : usual;
    if (map.empty() || std::ssize(map) % batch_.head_multiple != 0) {
      WrongSize("head_map", kNoRequest, std::ssize(map), std::ssize(usual));
    }
    const bool has_inverse = source_.Find("head_unmap") != nullptr;
    const Integers inverse = has_inverse ? Read("head_unmap") : Integers();
    if (has_inverse && std::ssize(inverse) != heads) {
      WrongSize("head_unmap", kNoRequest, std::ssize(inverse), heads);
    }
    for (int64_t i = 0; i < std::ssize(map); ++i) {
      if (map[i] < -1 || map[i] >= heads)
        Wrong("head_map", kNoRequest, i, map[i], usual[i % usual.size()]);
    }
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t first = std::find(map.begin(), map.end(), head) - map.begin();
      if (first == std::ssize(map)) {
        Add({"head_map", kNoRequest, {}, {}, head, Text("head_map leaves out head {}", head)});
      } else if (head < std::ssize(inverse)) {
        const int64_t place = inverse[head];
        if (place >= 0 && place < std::ssize(map) && map[place] == head) continue;
        Wrong("head_unmap", kNoRequest, head, place, first, ", where head_map puts that head");
      }
    }
  }

  // Any plan is right that takes each key once. Without ends, a split runs to the next one's start.
  void CheckSplits() {
    const bool has_ends = source_.Find("kv_split_ends") != nullptr;
    if (!has_ends && source_.Find("kv_split_starts") == nullptr &&
        source_.Find("kv_split_indptr") == nullptr) {
      return;
    }
    const Integers offsets = Read("kv_split_indptr");
    const Integers starts = Read("kv_split_starts");
    const Integers ends = has_ends ? Read("kv_split_ends") : Integers();
    if (std::ssize(offsets) <= batch_.Requests()) {
      return WrongSize("kv_split_indptr", kNoRequest, std::ssize(offsets), batch_.Requests() + 1);
    }
    const int64_t listed =
        has_ends ? std::min(std::ssize(starts), std::ssize(ends)) : std::ssize(starts);
    for (int64_t request = 0; request + 1 < std::ssize(offsets); ++request) {
      const int64_t first = offsets[request];
      const int64_t end = offsets[request + 1];
      if (first < 0 || end < first || end > listed) {
        Add({"kv_split_indptr", request, request + 1, end, std::nullopt,
             Text("kv_split_indptr gives it the splits [{}, {}) of {}", first, end, listed)});
        continue;
      }
      const int64_t length = request < batch_.Requests() ? batch_.seq_lens[request] : 0;
      std::vector<std::array<int64_t, 3>> ranges;  // A start, an end and an index.
      for (int64_t i = first; i < end; ++i) {
        const int64_t stop = has_ends      ? ends[i]
                             : i + 1 < end ? std::min(starts[i + 1], length)
                                           : length;
        // Splits of equal size may start beyond a short request, and then take nothing.
        const bool empty = stop == starts[i] || (starts[i] >= length && stop == length);
        if (!empty) ranges.push_back({starts[i], stop, i});
      }
      std::sort(ranges.begin(), ranges.end());
      CheckCover(request, length, ranges, has_ends);
    }
  }

  void CheckCover(int64_t request, int64_t length, std::span<const std::array<int64_t, 3>> ranges,
                  bool has_ends) {
    const std::string ends = has_ends ? "kv_split_ends" : "kv_split_starts";
    int64_t covered = 0;
    for (const auto& [start, end, index] : ranges) {
      if (start != covered) {
        return Wrong("kv_split_starts", request, index, start, covered,
                     start > covered ? ": keys are left out" : ": keys are taken twice");
      }
      if (end < start || end > length) {
        return Wrong(ends, request, index + (has_ends ? 0 : 1), end, length,
                     " at most, and not before its start");
      }
      covered = end;
    }
    if (covered == length) return;
    if (!ranges.empty()) {
      return Wrong(ends, request, ranges.back()[2], covered, length, ": keys are left out");
    }
    Add({"kv_split_indptr",
         request,
         {},
         {},
         {},
         Text("no split takes its {}", Count(length, "key"))});
  }

  const Case& source_;
  const Batch batch_;
  MetadataReport report_;
  std::set<std::pair<std::string, int64_t>> seen_;
};

}  // namespace

std::string MetadataFinding::Sentence() const {
  return request == kNoRequest ? message : Text("request {}: {}", request, message);
}

std::string MetadataReport::Summary() const {
  if (!findings.empty()) return Count(std::ssize(findings), "finding");
  if (checked.empty()) return "the batch is sound, and has no derived field to check";
  return Text("nothing is wrong in {}", Join(checked, ", "));
}

const std::vector<std::string>& BatchTensorNames() {
  static const std::vector<std::string> kNames = {"seq_lens",   "qo_indptr", "block_table",
                                                  "query_lens", "cos_cache", "sin_cache"};
  return kNames;
}

const std::vector<std::string>& BatchSettingNames() {
  static const std::vector<std::string> kNames = {
      "page_size",     "kernel_page_size", "padded_requests",
      "padded_tokens", "decode_threshold", "max_prefill_keys",
      "chunk_length",  "workspace",        "heads",
      "head_multiple", "num_kv_splits",    "num_sms",
      "all_fields"};
  return kNames;
}

const std::vector<std::string>& FieldNames() {
  static const std::vector<std::string> kNames = [] {
    std::vector<std::string> names = {
        "kv_indptr",       "kv_indices",        "kv_last_page_len",   "kv_indices_capacity",
        "padded_seq_lens", "slot_mapping",      "positions",          "num_decodes",
        "num_prefills",    "num_decode_tokens", "num_prefill_tokens", "prefill_chunk_indptr",
        "cu_seqlen_ks",    "cu_seqlen_ke",      "context_lens",       "chunk_starts",
        "chunk_seq_lens",  "head_map",          "head_unmap",         "kv_split_indptr",
        "kv_split_starts", "kv_split_ends"};
    names.insert(names.end(), EngineFieldNames().begin(), EngineFieldNames().end());
    return names;
  }();
  return kNames;
}

bool IsLaterBatchName(std::string_view name) {
  return name == "query_lens" || name == "num_sms" || name == "all_fields" || HoldsReals(name) ||
         std::ranges::count(EngineFieldNames(), name) > 0;
}

MetadataReport CheckMetadata(const Case& source) { return Checker(source).Run(); }

}  // namespace lastbit
