#include "emulator/case/row_source.h"

#include <algorithm>

#include "numerics/convert.h"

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

// Calls `visit(scale, elements)` for each run of `out` that shares a scale.
template <typename Visit>
void ForEachGroup(const RowPart& part, int64_t index, std::span<float> out, const Visit& visit) {
  if (!part.group_scales) return visit(part.scale.value_or(1.0F), out);
  const GroupScales& scales = *part.group_scales;
  const std::byte* code = scales.rows.Row(index);
  for (size_t first = 0; first < out.size(); first += scales.group) {
    float scale = 0;
    DecodeArray(code, scales.format, {&scale, 1});
    visit(scale, out.subspan(first, std::min<size_t>(scales.group, out.size() - first)));
    code += scales.format.Bits() / 8;
  }
}

}  // namespace

RowAddresses::RowAddresses(const Tensor& tensor, int64_t byte_offset) {
  const Tensor dense = tensor.shape[2] > 1 && tensor.strides[2] != 1 ? Contiguous(tensor) : tensor;
  base = dense.Size() > 0 ? dense.data + byte_offset : dense.data;
  inner = std::max<int64_t>(dense.shape[1], 1);
  outer_bytes = dense.strides[0] * ElementSize(dense.dtype);
  inner_bytes = dense.strides[1] * ElementSize(dense.dtype);
  owner = dense.owner;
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
    ForEachGroup(part, index, elements, [](float scale, std::span<float> group) {
      std::fill(group.begin(), group.end(), scale);
    });
  });
}

void RowSource::ReadOperands(int64_t index, Dequantization form, const Format& rounded_to,
                             std::span<float> out) const {
  ForEachPart(*this, out, [&](const RowPart& part, std::span<float> elements) {
    DecodeArray(part.rows.Row(index), part.format, elements);
    if (!HasScale(part)) return;
    ForEachGroup(part, index, elements, [&](float scale, std::span<float> group) {
      if (form == Dequantization::kRoundedScale) {
        scale = RoundTo(scale, rounded_to, Rounding::kNearestEven, Overflow::kNonFinite);
      }
      for (float& element : group) element *= scale;
    });
    if (form != Dequantization::kExact) RoundArray(elements, rounded_to, Overflow::kNonFinite);
  });
}

}  // namespace lastbit
