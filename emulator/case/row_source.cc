#include "emulator/case/row_source.h"

#include <algorithm>
#include <array>

#include "numerics/convert.h"
#include "support/simd.h"

namespace lastbit {
namespace {

bool HasScale(const RowPart& part) { return part.scale || part.group_scales; }

// Calls `visit(part, elements)` for each part that reaches into `out`.
template <typename Visit>
void ForEachPart(const RowSource& source, std::span<float> out, const Visit& visit) {
  for (const RowPart& part : source.parts) {
    const auto elements = out.first(std::min<size_t>(part.width, out.size()));
    if (!elements.empty()) visit(part, elements);
    out = out.subspan(elements.size());
  }
}

// Sets each element of `out` to `combine(element, its scale)`. The scales are first rounded to
// `rounded_to`, if that is given.
template <typename Combine>
void CombineWithScales(const RowPart& part, int64_t index, const Format* rounded_to,
                       std::span<float> out, const Combine& combine) {
  const size_t group = part.group_scales ? part.group_scales->group : out.size();
  std::array<float, 32> batch = {part.scale.value_or(1.0F)};
  for (size_t done = 0; !out.empty(); done += batch.size()) {
    const auto scales =
        std::span(batch).first(std::min(batch.size(), (out.size() + group - 1) / group));
    if (part.group_scales) {
      const Format& format = part.group_scales->format;
      DecodeArray(part.group_scales->rows.Row(index) + done * format.Bits() / 8, format, scales);
    }
    if (rounded_to != nullptr) RoundArray(scales, *rounded_to, Overflow::kNonFinite);
    Vectorized([&] {
      for (const float scale : scales) {
        const std::span<float> elements = out.first(std::min(group, out.size()));
#pragma omp simd
        for (size_t i = 0; i < elements.size(); ++i) elements[i] = combine(elements[i], scale);
        out = out.subspan(elements.size());
      }
    });
  }
}

}  // namespace

RowAddresses::RowAddresses(const Tensor& tensor, int64_t byte_offset) {
  const bool gaps = tensor.shape.back() > 1 && tensor.strides.back() != 1;
  const Tensor dense = gaps ? Contiguous(tensor) : tensor;
  base = dense.Size() > 0 ? dense.data + byte_offset : dense.data;
  inner = std::max<int64_t>(dense.shape[1], 1);
  outer_bytes = dense.strides[0] * ElementSize(dense.dtype);
  inner_bytes = dense.strides[1] * ElementSize(dense.dtype);
  owner = dense.owner;
  extent = dense.Extent();
  gpu = dense.gpu;
  if (dense.Rank() == 3) return;
  heads = std::max<int64_t>(dense.shape[2], 1);
  head_bytes = dense.strides[2] * ElementSize(dense.dtype);
}

float RowPart::ScaleOfRow(int64_t index) const {
  float own = scale.value_or(1.0F);
  if (group_scales) DecodeArray(group_scales->rows.Row(index), group_scales->format, {&own, 1});
  return own;
}

int RowSource::Width() const {
  int width = 0;
  for (const RowPart& part : parts) width += part.width;
  return width;
}

bool RowSource::IsScaled() const { return std::any_of(parts.begin(), parts.end(), HasScale); }

void RowSource::Prefetch(int64_t index) const {
  constexpr int kLineBytes = 64;
  for (const RowPart& part : parts) {
    const std::byte* row = part.rows.Row(index);
    const int bytes = part.width * part.format.Bits() / 8;
    for (int offset = 0; offset < bytes; offset += kLineBytes)
      __builtin_prefetch(row + offset, 0, 2);
  }
}

void RowSource::ReadElements(int64_t index, std::span<float> out) const {
  ForEachPart(*this, out, [&](const RowPart& part, std::span<float> elements) {
    DecodeArray(part.rows.Row(index), part.format, elements);
  });
}

void RowSource::ReadScales(int64_t index, std::span<float> out) const {
  ForEachPart(*this, out, [&](const RowPart& part, std::span<float> elements) {
    CombineWithScales(part, index, nullptr, elements, [](float, float scale) { return scale; });
  });
}

void RowSource::ReadOperands(int64_t index, Dequantization form, const Format& rounded_to,
                             std::span<float> out) const {
  ForEachPart(*this, out, [&](const RowPart& part, std::span<float> elements) {
    DecodeArray(part.rows.Row(index), part.format, elements);
    if (!HasScale(part)) return;
    CombineWithScales(part, index, form == Dequantization::kRoundedScale ? &rounded_to : nullptr,
                      elements, [](float element, float scale) { return element * scale; });
    if (form != Dequantization::kExact) RoundArray(elements, rounded_to, Overflow::kNonFinite);
  });
}

}  // namespace lastbit
