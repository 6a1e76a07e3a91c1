#include "verify/identify/probe_batch.h"

#include <algorithm>
#include <numeric>

#include "numerics/quantize.h"

namespace lastbit {
namespace {

void AddFp8(const std::string& name, const std::string& scale_name, const Format& format,
            const Shape& shape, std::span<const float> values, Case& inputs) {
  const Quantized stored = QuantizeTensor(values, format, Fp8Scale::kExact);
  inputs.tensors[name] = TensorOfCodes(DTypeOf(format), shape, stored.codes);
  inputs.tensors[scale_name] = TensorOfValues(kFp32, {1}, stored.scales);
}

// Each row is its latent codes, a scale for every 128 of them, and its rope part in bf16.
Tensor PackDsMla(const Shape& shape, size_t latent, std::span<const float> values) {
  std::vector<std::byte> bytes;
  const auto append = [&](const auto& items) {
    std::ranges::copy(std::as_bytes(std::span(items)), std::back_inserter(bytes));
  };
  for (size_t first = 0; first < values.size(); first += shape[2]) {
    const Quantized stored =
        QuantizeGroups(values.subspan(first, latent), kE4m3, 128, Fp8Scale::kExact);
    append(stored.codes);
    append(stored.scales);
    for (const float x : values.subspan(first + latent, shape[2] - latent)) {
      append(std::array{
          static_cast<uint16_t>(Round(x, kBf16, Rounding::kNearestEven, Overflow::kSaturate))});
    }
  }
  const int64_t row_bytes = std::ssize(bytes) / (shape[0] * shape[1]);
  return TensorOfBytes(DType::kU8, {shape[0], shape[1], row_bytes}, std::move(bytes));
}

void AddCache(const ProbeShape& kind, const Shape& shape, std::span<const float> values,
              Case& inputs) {
  if (kind.kv_format == "fp8_ds_mla") {
    inputs.tensors["kv_cache"] = PackDsMla(shape, kind.value_width, values);
    inputs.metadata["kv_format"] = kind.kv_format;
  } else if (kind.kv_format == "mxfp4") {
    const Quantized stored = QuantizeMx(values, kE2m1, MxScale::kRoundUp);
    inputs.tensors["kv_cache"] =
        TensorOfCodes(DType::kU8, {shape[0], shape[1], shape[2] / 2}, PackNibbles(stored.codes));
    inputs.tensors["kv_scale"] =
        TensorOfValues(kE8m0, {shape[0], shape[1], shape[2] / kMxBlock}, stored.scales);
    inputs.metadata["kv_format"] = kind.kv_format;
  } else if (kind.kv_format == "same") {
    inputs.tensors["kv_cache"] = TensorOfValues(kind.format, shape, values);
  } else {
    AddFp8("kv_cache", "kv_scale", FormatNamed(kind.kv_format), shape, values, inputs);
  }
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
  const int64_t rows = int64_t{shape_.heads} * (shape_.expanded ? kPatterns : 1);
  for (int64_t row = 0; row < rows; ++row) {
    const auto query = queries.begin() + row % kPatterns * shape_.qk_width;
    queries_.insert(queries_.end(), query, query + shape_.qk_width);
  }
  focus_.push_back(focus);
  lengths_.push_back(length);
  tables_.push_back(pages);
}

void ProbeBatch::WritePaged(Case& inputs) const {
  const int64_t requests = std::ssize(lengths_);
  const int64_t most_pages = Pages(std::ranges::max(lengths_));
  std::vector<int64_t> table(requests * most_pages);
  for (int64_t i = 0; i < requests; ++i) std::ranges::copy(tables_[i], &table[i * most_pages]);
  inputs.tensors["block_table"] = TensorOfIntegers({requests, most_pages}, table);
  inputs.tensors["seq_lens"] = TensorOfIntegers({requests}, lengths_);
  inputs.metadata["v_head_dim"] = Text("{}", shape_.value_width);
  AddCache(shape_, {std::ssize(cache_) / PageElements(), shape_.page_size, shape_.qk_width}, cache_,
           inputs);
}

// Every head gets a copy of the keys, and their leading part as its values.
void ProbeBatch::WriteExpanded(Case& inputs) const {
  std::vector<float> keys;
  std::vector<float> values;
  std::vector<int64_t> token_offsets = {0};
  std::vector<int64_t> key_offsets = {0};
  for (size_t i = 0; i < lengths_.size(); ++i) {
    for (int64_t row = 0; row < lengths_[i] * shape_.heads; ++row) {
      const int64_t position = row / shape_.heads;
      const int64_t slot =
          tables_[i][position / shape_.page_size] * shape_.page_size + position % shape_.page_size;
      const auto key = cache_.begin() + slot * shape_.qk_width;
      keys.insert(keys.end(), key, key + shape_.qk_width);
      values.insert(values.end(), key, key + shape_.value_width);
    }
    token_offsets.push_back(token_offsets.back() + kPatterns);
    key_offsets.push_back(key_offsets.back() + lengths_[i]);
  }
  const int64_t count = key_offsets.back();
  inputs.tensors["k"] = TensorOfValues(shape_.format, {count, shape_.heads, shape_.qk_width}, keys);
  inputs.tensors["v"] =
      TensorOfValues(shape_.format, {count, shape_.heads, shape_.value_width}, values);
  inputs.tensors["qo_indptr"] = TensorOfIntegers({std::ssize(token_offsets)}, token_offsets);
  inputs.tensors["kv_indptr"] = TensorOfIntegers({std::ssize(key_offsets)}, key_offsets);
}

Probe ProbeBatch::Finish(std::string name, bool optional) const {
  Case inputs;
  inputs.name = std::move(name);
  inputs.metadata = {{"op", shape_.expanded ? "attention" : "mla_attention"},
                     {"sm_scale", Text("{}", sm_scale_)}};
  const Shape shape = {std::ssize(queries_) / shape_.heads / shape_.qk_width, shape_.heads,
                       shape_.qk_width};
  if (shape_.fp8_queries) {
    AddFp8("q", "q_scale", FormatNamed(shape_.kv_format), shape, queries_, inputs);
  } else {
    inputs.tensors["q"] = TensorOfValues(shape_.format, shape, queries_);
  }
  if (!sinks_.empty()) inputs.tensors["sinks"] = TensorOfValues(kFp32, {shape_.heads}, sinks_);
  shape_.expanded ? WriteExpanded(inputs) : WritePaged(inputs);
  return {inputs, IsQuantized() ? std::vector<Focus>() : focus_, optional};
}

}  // namespace lastbit
