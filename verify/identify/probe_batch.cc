#include "verify/identify/probe_batch.h"

#include <algorithm>
#include <numeric>

#include "emulator/attention/case_builder.h"

namespace lastbit {
namespace {

void AddCache(const ProbeShape& kind, int64_t pages, const std::vector<float>& keys, Case& inputs) {
  if (kind.kv_format == Name(CachePacking::kDsMla) || kind.kv_format == Name(CachePacking::kDsV4) ||
      kind.kv_format == Name(CachePacking::kMxfp4)) {
    CacheBuilder cache(kind.kv_format, pages, kind.page_size, kind.qk_width,
                       {.mx_scale = MxScale::kRoundUp});
    cache.WriteAll(keys);
    return cache.AddTo(inputs, "kv_cache");
  }
  const Format format = kind.kv_format == "same" ? kind.format : FormatNamed(kind.kv_format);
  AddOperand("kv_cache", "kv_scale", format, {pages, kind.page_size, kind.qk_width}, keys, inputs);
}

}  // namespace

bool ProbeBatch::Allows(int64_t length) const {
  constexpr int64_t kLongestList = 640;
  return !shape_.sparse || length <= kLongestList;
}

void ProbeBatch::Add(Design design, std::initializer_list<int64_t> lengths, int64_t stretch,
                     std::optional<Focus> focus) {
  // The other designs need more bits or more range than a quantised cache has.
  if (IsQuantized() && design != &RequestDesigner::Ramps) design = &RequestDesigner::Plain;
  for (const int64_t length : lengths) {
    if (!Allows(length * stretch) || (IsQuantized() && stretch > 1)) continue;
    ProbeRequest request = (designer_.*design)(length);
    const int64_t spare = Pages(length) * shape_.page_size - length;
    const ProbeRequest rest = IsQuantized() ? designer_.Plain(spare) : designer_.Weightless(spare);
    request.keys.insert(request.keys.end(), rest.keys.begin(), rest.keys.end());
    std::vector<int64_t> pages = Store(request.keys);
    if (stretch > 1 && weightless_page_ < 0) {
      weightless_page_ = Store(designer_.Weightless(shape_.page_size).keys).front();
    }
    pages.resize(Pages(length * stretch), weightless_page_);
    Append(focus.value_or(request.focus), request.queries, length * stretch, pages);
  }
}

void ProbeBatch::AddRereading(int64_t length) {
  if (!Allows(length)) return;
  std::vector<int64_t> pages(Pages(length));
  for (int64_t& page : pages) page = random_.Pick(tables_.back());
  Append(Focus::kAny, designer_.Plain(0).queries, length, pages);
}

std::vector<int64_t> ProbeBatch::Store(const std::vector<float>& keys) {
  std::vector<int64_t> pages(keys.size() / PageElements());
  std::iota(pages.begin(), pages.end(), std::ssize(cache_) / PageElements());
  cache_.insert(cache_.end(), keys.begin(), keys.end());
  return pages;
}

void ProbeBatch::Append(Focus focus, const std::vector<float>& queries, int64_t length,
                        const std::vector<int64_t>& pages) {
  // A prefill kernel gets a token for each pattern, and a decode kernel a head.
  const int64_t rows = int64_t{shape_.heads} * (shape_.IsExpanded() ? kPatterns : 1);
  for (int64_t row = 0; row < rows; ++row) {
    const auto query = queries.begin() + row % kPatterns * shape_.qk_width;
    queries_.insert(queries_.end(), query + shape_.FirstScored(), query + shape_.qk_width);
  }
  focus_.push_back(focus);
  lengths_.push_back(length);
  tables_.push_back(pages);
}

void ProbeBatch::WriteLatent(Case& inputs) const {
  AddPageTable(tables_, lengths_, Pages(std::ranges::max(lengths_)), inputs);
  AddCache(shape_, std::ssize(cache_) / PageElements(), cache_, inputs);
}

void ProbeBatch::WriteLists(Case& inputs) const {
  const int64_t width = std::max<int64_t>(std::ranges::max(lengths_), 1);
  std::vector<int64_t> lists(lengths_.size() * width, kNoKey);
  for (size_t i = 0; i < lengths_.size(); ++i) {
    for (int64_t at = 0; at < lengths_[i]; ++at) {
      lists[i * width + at] =
          tables_[i][at / shape_.page_size] * shape_.page_size + at % shape_.page_size;
    }
  }
  inputs.tensors["topk_indices"] = TensorOfIntegers({std::ssize(lengths_), width}, lists);
  AddCache(shape_, std::ssize(cache_) / PageElements(), cache_, inputs);
}

// Every KV head gets a copy of the keys and values.
void ProbeBatch::WritePaged(Case& inputs) const {
  AddPageTable(tables_, lengths_, Pages(std::ranges::max(lengths_)), inputs);
  const Format format = shape_.kv_format == "same" ? shape_.format : FormatNamed(shape_.kv_format);
  const auto add = [&](const std::string& side, int first, int width) {
    std::vector<float> rows;
    for (auto key = cache_.begin(); key != cache_.end(); key += shape_.qk_width) {
      for (int head = 0; head < shape_.kv_heads; ++head) {
        rows.insert(rows.end(), key + first, key + first + width);
      }
    }
    AddOperand(side + "_cache", side + "_scale", format,
               {std::ssize(cache_) / PageElements(), shape_.page_size, shape_.kv_heads, width},
               std::move(rows), inputs);
  };
  add("k", shape_.value_width, shape_.qk_width - shape_.value_width);
  add("v", 0, shape_.value_width);
}

// Every head gets a copy of the keys, and their leading part as its values.
void ProbeBatch::WriteExpanded(Case& inputs) const {
  std::vector<float> keys;
  std::vector<float> values;
  for (size_t i = 0; i < lengths_.size(); ++i) {
    for (int64_t row = 0; row < lengths_[i] * shape_.heads; ++row) {
      const int64_t position = row / shape_.heads;
      const int64_t slot =
          tables_[i][position / shape_.page_size] * shape_.page_size + position % shape_.page_size;
      const auto key = cache_.begin() + slot * shape_.qk_width;
      keys.insert(keys.end(), key, key + shape_.qk_width);
      values.insert(values.end(), key, key + shape_.value_width);
    }
  }
  const int64_t count = std::reduce(lengths_.begin(), lengths_.end());
  AddOperand("k", "k_scale", shape_.format, {count, shape_.heads, shape_.qk_width}, std::move(keys),
             inputs);
  AddOperand("v", "v_scale", shape_.format, {count, shape_.heads, shape_.value_width},
             std::move(values), inputs);
  AddOffsets("qo_indptr", std::vector<int64_t>(lengths_.size(), kPatterns), inputs);
  AddOffsets("kv_indptr", lengths_, inputs);
}

Probe ProbeBatch::Finish(std::string name, bool optional) const {
  // The values of DeepSeek V4 include the elements that make the score.
  const bool v4 = shape_.kv_format == Name(CachePacking::kDsV4);
  Case inputs = NewAttentionCase(shape_.form, sm_scale_, v4 ? shape_.qk_width : shape_.value_width);
  inputs.name = std::move(name);
  const int width = shape_.qk_width - shape_.FirstScored();
  const Shape shape = {std::ssize(queries_) / shape_.heads / width, shape_.heads, width};
  const Format format = shape_.fp8_queries ? FormatNamed(shape_.kv_format) : shape_.format;
  AddOperand("q", "q_scale", format, shape, queries_, inputs);
  if (!sinks_.empty()) inputs.tensors["sinks"] = TensorOfValues(kFp32, {shape_.heads}, sinks_);
  if (shape_.IsExpanded()) {
    WriteExpanded(inputs);
  } else if (shape_.form == CacheForm::kPaged) {
    WritePaged(inputs);
  } else if (v4) {
    WriteLists(inputs);
  } else {
    WriteLatent(inputs);
  }
  return {inputs, IsQuantized() ? std::vector<Focus>() : focus_, optional};
}

}  // namespace lastbit
