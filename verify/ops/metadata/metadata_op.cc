// The op `batch_metadata`. It is integer arithmetic, so every tier is the same.
#include <cmath>
#include <numeric>

#include "verify/engine/step.h"
#include "verify/ops/attention/fields.h"
#include "verify/ops/metadata/check.h"
#include "verify/ops/registry.h"

namespace lastbit {
namespace {

CaseResult JudgeMetadata(const Case& source, const Profile& /*profile*/, Tier /*tier*/,
                         const Execution& /*execution*/) {
  constexpr size_t kMostShown = 20;
  const MetadataReport report = CheckMetadata(source);
  CaseResult result;
  result.summary = report.Summary();
  result.verdict = report.checked.empty() ? Verdict::kSkipped : Verdict::kPass;
  for (size_t i = 0; i < std::min(report.findings.size(), kMostShown); ++i) {
    result.verdict = Verdict::kFail;
    result.worst_ratio = INFINITY;
    result.details.push_back({"finding", report.findings[i].Sentence()});
  }
  return result;
}

Case Emulate(const Case& source, const Profile& /*profile*/, const Execution& /*execution*/) {
  Case built = source;
  for (const std::string& name : FieldNames()) built.tensors.erase(name);
  const MetadataReport report = CheckMetadata(built);
  if (!report.findings.empty()) throw InputError(report.findings.front().Sentence());
  for (const auto& [name, field] : DeriveFields(ResolveBatch(source))) {
    built.tensors[name] = field.ToTensor();
  }
  return built;
}

using Settings = std::map<std::string, std::string, std::less<>>;

Case BatchOf(Draw& draw, const std::vector<int64_t>& lengths, const std::vector<int64_t>& queries,
             int64_t page, Settings settings) {
  Case made;
  made.tensors = {{"seq_lens", ListOf(lengths)},
                  {"qo_indptr", OffsetsOf(queries)},
                  {"block_table", draw.ShuffledTable(lengths, page)}};
  made.metadata = std::move(settings);
  made.metadata["page_size"] = std::to_string(page);
  return made;
}

// Decodes, then prefills. Lengths lie on, just before and just after a page's end.
Case MixedBatch(Draw& draw, const Settings& settings) {
  const int64_t page = draw.PageSize(16);
  const std::vector<int64_t> lengths = {
      1, 2 * page, 3 * page + 1, 7, 9 * page + 3, page + 5, draw.random.Between(2, 6 * page + 2)};
  return BatchOf(draw, lengths, {1, 1, 1, 7, 3, 5, 2}, page, settings);
}

// The last third are prefills.
Case SizedBatch(Draw& draw, int64_t requests, int64_t longest, int64_t page, Settings settings) {
  std::vector<int64_t> lengths;
  std::vector<int64_t> queries;
  for (int64_t i = 0; i < requests; ++i) {
    lengths.push_back(i == requests - 1 ? longest : draw.random.Between(2, longest));
    const bool prefill = i >= requests - requests / 3;
    queries.push_back(prefill ? draw.random.Between(2, std::min<int64_t>(lengths[i], 40)) : 1);
  }
  if (settings.contains("padded_requests")) {
    settings["padded_requests"] = std::to_string(requests + 7);
    settings["padded_tokens"] = std::to_string(std::reduce(queries.begin(), queries.end()) + 19);
  }
  for (const char* limit : {"max_prefill_keys", "chunk_length"}) {
    if (settings.contains(limit)) settings[limit] = std::to_string((longest / 48 + 1) * 16);
  }
  return BatchOf(draw, lengths, queries, draw.PageSize(page), std::move(settings));
}

std::vector<std::pair<std::string, Settings>> Designs() {
  return {{"plain", {}},
          {"page-size-1", {{"kernel_page_size", "1"}}},
          {"graph", {{"padded_requests", "12"}, {"padded_tokens", "32"}}},
          {"mixed", {{"decode_threshold", "1"}}},
          {"prefill-chunks", {{"max_prefill_keys", "100"}}},
          {"context-chunks", {{"chunk_length", "48"}}},
          {"splits", {{"num_kv_splits", "4"}}},
          {"heads6", {{"heads", "6"}}},
          {"heads8", {{"heads", "8"}}},
          {"heads24", {{"heads", "24"}}},
          {"all-fields",
           {{"all_fields", "1"},
            {"decode_threshold", "1"},
            {"kernel_page_size", "1"},
            {"max_prefill_keys", "100"},
            {"chunk_length", "48"},
            {"num_sms", "2"}}}};
}

std::vector<Family> Families() {
  std::vector<Family> families;
  for (const auto& design : Designs()) {
    families.push_back(
        {design.first, [design](Draw& draw) { return MixedBatch(draw, design.second); }});
  }
  return families;
}

std::vector<SizedFamily> MetadataSizes() {
  using enum SuiteSize;
  std::vector<SizedFamily> sizes;
  const auto add = [&](SuiteSize suite, int64_t requests, int64_t longest, int64_t page) {
    for (const auto& design : Designs()) {
      if (design.second.contains("heads")) continue;  // No size changes a map of heads.
      sizes.push_back(
          {suite, {Text("{}-batch{}-keys{}", design.first, requests, longest), [=](Draw& draw) {
                     return SizedBatch(draw, requests, longest, page, design.second);
                   }}});
    }
  };
  add(kQuick, 1, 64, 64);
  add(kQuick, 3, 70001, 64);
  add(kQuick, 261, 200, 16);
  add(kFull, 32, 4097, 128);
  add(kFull, 1031, 700, 32);
  return sizes;
}

// Changes one field of a correct result, if the batch determines it.
using Change = void (*)(const Batch& batch, const std::string& variant, BatchField& field);

std::function<Case(Planting&)> Changing(const std::string& name, Change change) {
  return [name, change](Planting& at) {
    Case built = at.correct(at.source);
    const Batch batch = ResolveBatch(at.source);
    BatchFields fields = DeriveFields(batch);
    if (const auto field = fields.find(name); field != fields.end()) {
      change(batch, at.variant, field->second);
      built.tensors[name] = field->second.ToTensor();
    }
    return built;
  };
}

void StaleLastPages(const Batch& batch, const std::string& variant, BatchField& field) {
  for (int64_t i = 0; i < batch.Requests() && batch.kernel_page_size < batch.page_size; ++i) {
    const int64_t length = batch.seq_lens[i];
    field.values[i] =
        variant == "whole" || length == 0 ? length : (length - 1) % batch.page_size + 1;
  }
}

void OneBlockAnEntry(const Batch& batch, const std::string& /*variant*/, BatchField& field) {
  field.values[0] = batch.padded_requests * batch.table_width;
}

void StalePadding(const Batch& batch, const std::string& /*variant*/, BatchField& field) {
  for (size_t i = batch.Requests() + 1; i < field.values.size(); ++i) {
    field.values[i] = field.values[i - 1] + batch.table_width;
  }
}

void InverseOfOtherRule(const Batch& /*batch*/, const std::string& /*variant*/, BatchField& field) {
  std::iota(field.values.begin(), field.values.end(), 0);
}

void SpansFromZero(const Batch& /*batch*/, const std::string& /*variant*/, BatchField& field) {
  std::fill(field.values.begin(), field.values.end(), 0);
}

void BadSplitEnds(const Batch& batch, const std::string& variant, BatchField& field) {
  for (size_t i = 0; i < field.values.size(); ++i) {
    const int64_t length = batch.seq_lens[field.requests[i]];
    const int64_t splits = batch.num_kv_splits.value_or(1);
    int64_t& end = field.values[i];
    end =
        variant == "overlap" ? std::min(end + 1, length) : std::min(end, length / splits * splits);
  }
}

void TotalLengths(const Batch& batch, const std::string& /*variant*/, BatchField& field) {
  for (size_t i = 0; i < field.values.size(); ++i)
    field.values[i] = batch.seq_lens[field.requests[i]];
}

std::vector<StepFault> Faults() {
  using enum FaultPlace;
  return {{{"remap-last-page-len",
            kLayout,
            "After remapping to page size 1, leaves last_page_len at the length modulo the block "
            "size, or at the whole length.",
            "A length other than 1 modulo the block size.",
            {"modulo", "whole"}},
           Changing("kv_last_page_len", StaleLastPages)},
          {{"index-buffer-in-blocks", kLayout,
            "Sizes the index buffer in blocks, but fills it with tokens.",
            "Page size 1, and more keys than the block table has entries."},
           Changing("kv_indices_capacity", OneBlockAnEntry)},
          {{"padding-rows-stale", kState, "Leaves an earlier batch's offsets in graph-padded rows.",
            "A batch smaller than its graph."},
           Changing("kv_indptr", StalePadding)},
          {{"head-unpadding-wrong", kLayout,
            "Keeps the first heads of the output, although each head was repeated in place.",
            "A head count that divides the padded one."},
           Changing("head_unmap", InverseOfOtherRule)},
          {{"span-start-missing", kLayout, "Starts every indexer span at 0.",
            "Two requests in one prefill chunk."},
           Changing("cu_seqlen_ks", SpansFromZero)},
          {{"split-plan-wrong",
            kLayout,
            "Drops the keys that do not divide among the splits, or puts a boundary key in two.",
            "Lengths that are no multiple of the split count.",
            {"remainder", "overlap"}},
           Changing("kv_split_ends", BadSplitEnds)},
          {{"context-lens-total", kLayout, "Gives total lengths where cached lengths are meant.",
            "Any prefill."},
           Changing("context_lens", TotalLengths)}};
}

}  // namespace

Step MetadataStep() {
  Step step;
  step.name = "batch_metadata";
  step.fields =
      JoinFields({BorrowedFields({"seq_lens", "qo_indptr", "block_table"}),
                  TensorFields(FieldRole::kOption, {"query_lens", "cos_cache", "sin_cache"}),
                  TensorFields(FieldRole::kOutput, FieldNames())});
  for (const std::string& name : BatchSettingNames()) {
    step.fields.push_back(SettingField(name, name == "head_multiple" ? Batch().head_multiple : 0));
  }
  for (Field& field : step.fields) {
    if (IsLaterBatchName(field.name)) field.version = 2;
    if (field.name == "all_fields") field.passing = Passing::kOptional;
  }
  step.outputs_on_request = true;
  step.essential = {{"seq_lens"}, {"page_size"}};
  step.dtypes = {"bf16"};
  step.describe = [](const Case& source, const Profile&) -> std::vector<Detail> {
    const Batch batch = ResolveBatch(source);
    return {{"batch", Text("{} with {}", Count(batch.Requests(), "request"),
                           Count(batch.qo_indptr.back(), "token"))},
            {"pages",
             Text("of {}, which the kernel sees as {}", batch.page_size, batch.kernel_page_size)}};
  };
  step.judge = JudgeMetadata;
  step.emulate = Emulate;
  step.families = Families();
  step.sizes = MetadataSizes();
  step.faults = Faults();
  return step;
}

}  // namespace lastbit
