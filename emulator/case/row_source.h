// Rows of stored numbers, whatever their layout: queries, cache entries, outputs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "emulator/case/tensor.h"

namespace lastbit {

// How a stored element x with scale s becomes an operand. r rounds to the query's 16-bit type.
enum class Dequantization {
  kExact,         // x * s
  kRounded,       // r(x * s), the product being taken in fp32
  kRoundedScale,  // r(x * r(s))
};
constexpr auto NamesOf(Dequantization) { return Names("exact", "rounded", "rounded-scale"); }

// Where the rows of a [outer, inner, width] or [outer, inner, heads, width] tensor start. They are
// counted in row-major order, whatever the strides.
struct RowAddresses {
  const std::byte* base = nullptr;
  int64_t inner = 1;
  int64_t heads = 1;
  int64_t outer_bytes = 0;
  int64_t inner_bytes = 0;
  int64_t head_bytes = 0;
  std::shared_ptr<const void> owner;
  std::span<const std::byte> extent;  // Of the tensor, for copying it.
  const Gpu* gpu = nullptr;           // As the tensor's.

  // The rows of a second tensor may follow.
  int64_t own_rows = INT64_MAX;
  std::shared_ptr<const RowAddresses> rest;

  RowAddresses() = default;
  // `tensor` is copied if its last axis is not dense.
  explicit RowAddresses(const Tensor& tensor, int64_t byte_offset = 0);

  const std::byte* Row(int64_t index) const {
    return index < own_rows ? OwnRow(index) : rest->OwnRow(index - own_rows);
  }

 private:
  const std::byte* OwnRow(int64_t index) const {
    const std::byte* start = base;
    if (heads > 1) {
      start += index % heads * head_bytes;
      index /= heads;
    }
    return start + index / inner * outer_bytes + index % inner * inner_bytes;
  }
};

// How far one of a part's many scales reaches.
enum class ScaleReach {
  kGroup,
  kRow,   // The group is the whole row.
  kHead,  // And all rows of a head have the same scale.
};

// One scale for every `group` elements of a row.
struct GroupScales {
  RowAddresses rows;
  Format format;
  int group;
  ScaleReach reach = ScaleReach::kGroup;
};

// A run of a row's elements that share one format.
struct RowPart {
  std::string tensor;  // For messages.
  RowAddresses rows;
  Format format;
  int width;
  std::optional<float> scale = {};
  std::optional<GroupScales> group_scales = {};

  bool HasScalesFor(ScaleReach reach) const { return group_scales && group_scales->reach == reach; }
  // Unless a row has several. 1 if there is none.
  float ScaleOfRow(int64_t index) const;
};

struct RowSource {
  std::vector<RowPart> parts;

  const std::string& Name() const { return parts.front().tensor; }  // For messages.
  int Width() const;
  bool IsScaled() const;

  // Starts loading row `index` into the processor's cache.
  void Prefetch(int64_t index) const;

  // Each of these fills `out` with the leading elements of row `index`.
  // The stored elements, without their scales.
  void ReadElements(int64_t index, std::span<float> out) const;
  // The scale of each element; 1 where there is none.
  void ReadScales(int64_t index, std::span<float> out) const;
  // Elements times scales, with r rounding to `rounded_to`. kExact is rounded to fp32 here.
  void ReadOperands(int64_t index, Dequantization form, const Format& rounded_to,
                    std::span<float> out) const;
};

}  // namespace lastbit
