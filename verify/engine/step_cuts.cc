#include "verify/engine/step_cuts.h"

#include <algorithm>
#include <numeric>

#include "emulator/case/arrays.h"
#include "verify/engine/field_slices.h"

namespace lastbit {
namespace {

// Adds the sizes that one tensor shows. Spare axes, as of a batch, belong to the tokens.
void AddAxisSizes(const FieldAxes& axes, const Shape& shape, std::map<FieldAxis, int64_t>& sizes) {
  if (axes.back() != FieldAxis::kWidth || shape.size() < axes.size()) return;
  auto next = shape.begin();
  for (const FieldAxis axis : std::span(axes).first(axes.size() - 1)) {
    const auto end = next + 1 + (axis == FieldAxis::kTokens ? shape.size() - axes.size() : 0);
    const int64_t size = std::reduce(next, end, int64_t{1}, std::multiplies());
    if (axis == FieldAxis::kTokens || axis == FieldAxis::kHeads || axis == FieldAxis::kParts)
      sizes.emplace(axis, size);
    next = end;
  }
}

// The entries of the kept requests, for which the offsets `name` are written anew if the call has
// them.
FieldCut::Entries EntriesOfRequests(const std::vector<int64_t>& offsets,
                                    const std::vector<int64_t>& requests, const std::string& name,
                                    Case& call) {
  FieldCut::Entries entries = {offsets.back(), {}};
  std::vector<int64_t> kept_offsets = {0};
  for (const int64_t request : requests) {
    for (int64_t i = offsets[request]; i < offsets[request + 1]; ++i) entries.kept.push_back(i);
    kept_offsets.push_back(std::ssize(entries.kept));
  }
  if (call.Find(name) != nullptr)
    call.tensors[name] = TensorOfIntegers({std::ssize(kept_offsets)}, kept_offsets);
  return entries;
}

// Cutting joins a batch's axis with its queries', and a kernel may count on having both.
void RestoreBatchAxes(const Case& before, int64_t requests, Case& after) {
  for (auto& [name, tensor] : after.tensors) {
    Shape shape = before.Require(name).shape;
    if (std::ssize(shape) != tensor.Rank() + 1) continue;
    shape.front() = requests;
    std::copy(tensor.shape.begin() + 1, tensor.shape.end(), shape.begin() + 2);
    if (requests * shape[1] == tensor.shape.front()) tensor = Reshaped(tensor, shape);
  }
}

}  // namespace

std::map<FieldAxis, int64_t> AxisSizes(const FieldTable& fields, const Case& call) {
  std::map<FieldAxis, int64_t> sizes;
  for (const Field& field : fields) {
    const Tensor* tensor = call.Find(field.name);
    if (tensor != nullptr && !field.IsOutput() && !field.axes.empty())
      AddAxisSizes(field.axes.front(), tensor->shape, sizes);
  }
  const Tensor* lengths = call.Find("seq_lens");
  if (const Tensor* offsets = call.Find("qo_indptr"); offsets != nullptr && offsets->Size() > 0) {
    sizes.emplace(FieldAxis::kRequests, offsets->Size() - 1);
    sizes.emplace(FieldAxis::kTokens, ReadIntegers(*offsets, "qo_indptr").back());
  } else if (lengths != nullptr && lengths->Rank() > 0) {
    sizes.emplace(FieldAxis::kRequests, lengths->shape.front());
    sizes.emplace(FieldAxis::kTokens, lengths->Size());
  }
  sizes.emplace(FieldAxis::kRequests, sizes[FieldAxis::kTokens]);
  return sizes;
}

int64_t RequestOfToken(const FieldTable& fields, const Case& call, int64_t token) {
  std::map<FieldAxis, int64_t> sizes = AxisSizes(fields, call);
  const int64_t requests = sizes[FieldAxis::kRequests];
  const std::vector<int64_t> offsets = QueryOffsets(call, requests, sizes[FieldAxis::kTokens]);
  return std::min(std::ranges::upper_bound(offsets, token) - offsets.begin(), requests) - 1;
}

Case Resized(const FieldTable& fields, Case call, FieldAxis axis, int64_t first, int64_t count) {
  using enum FieldAxis;
  for (const std::string& name : NamesWhere(fields, &Field::IsOutput)) call.tensors.erase(name);
  const Case before = call;
  FieldCut cut;
  for (const auto& [each, size] : AxisSizes(fields, call)) {
    FieldCut::Entries& entries = cut.axes[each] = {size, {}};
    if (each == axis && size == 0) Refuse("the case has nothing to cut");
    for (int64_t i = 0; i < (each == axis ? count : size); ++i)
      entries.kept.push_back(each == axis ? (first + i) % size : i);
  }
  const FieldCut::Entries requests = cut.axes[kRequests];
  cut.axes[kTokens] = EntriesOfRequests(QueryOffsets(call, requests.size, cut.axes[kTokens].size),
                                        requests.kept, "qo_indptr", call);
  // Keys that lie in one run for each request go with it, and have a head for each query head.
  if (call.Find("kv_indptr") != nullptr && call.Find("kv_indices") == nullptr) {
    cut.axes[kPages] = EntriesOfRequests(Offsets(call, "kv_indptr", requests.size, kAny),
                                         requests.kept, "kv_indptr", call);
    cut.axes[kKvHeads] = cut.axes[kHeads];
  }
  CutFields(fields, cut, call);
  RestoreBatchAxes(before, std::ssize(requests.kept), call);
  return call;
}

}  // namespace lastbit
