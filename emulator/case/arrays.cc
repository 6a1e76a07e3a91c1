#include "emulator/case/arrays.h"

#include <cmath>

namespace lastbit {
namespace {

// Far above real use. It keeps a damaged file, whose empty tensors cost nothing, from exhausting
// memory.
constexpr int64_t kLongestAxis = int64_t{1} << 28;

bool Matches(const Shape& shape, const Shape& pattern) {
  return std::equal(shape.begin(), shape.end(), pattern.begin(), pattern.end(),
                    [](int64_t size, int64_t wanted) {
                      return wanted == kAny ? size <= kLongestAxis : size == wanted;
                    });
}

}  // namespace

Tensor Shaped(const Case& source, std::string_view name, const Shape& pattern,
              std::string_view axes) {
  const Tensor& tensor = source.Require(name);
  Shape shape = tensor.shape;
  if (shape.empty()) shape = {1};
  // A KV-head axis stands just before the last.
  while (shape.size() > pattern.size() && shape.size() > 2 && shape[shape.size() - 2] == 1) {
    shape.erase(shape.end() - 2);
  }
  while (shape.size() > pattern.size() && std::max(shape[0], shape[1]) <= kLongestAxis) {
    shape[1] *= shape[0];
    shape.erase(shape.begin());
  }
  if (Matches(shape, pattern)) return Reshaped(tensor, shape);
  std::vector<std::string> sizes;
  for (const int64_t size : pattern) sizes.push_back(size == kAny ? "any" : std::to_string(size));
  Refuse("shape mismatch: tensor '{}' has shape {}; expected [{}], which here is [{}]", name,
         ShapeText(tensor.shape), axes, Join(sizes, ", "));
}

std::vector<int64_t> ShapedIntegers(const Case& source, std::string_view name, const Shape& pattern,
                                    std::string_view axes) {
  return ReadIntegers(Shaped(source, name, pattern, axes), name);
}

int64_t RequiredInteger(const Case& source, std::string_view key, int64_t low, int64_t high) {
  const std::optional<int64_t> value = source.Integer(key, low, high);
  if (!value) Refuse("metadata '{}' is missing", key);
  return *value;
}

std::vector<float> FiniteFloats(const Tensor& tensor, std::string_view name) {
  std::vector<float> values = ReadFloats(tensor, name);
  for (size_t i = 0; i < values.size(); ++i) {
    if (!std::isfinite(values[i])) Refuse("tensor '{}' holds {} at element {}", name, values[i], i);
  }
  return values;
}

Format WideFormat(const Tensor& tensor, std::string_view name) {
  const Format* format = FormatOf(tensor.dtype);
  if (format == nullptr || format->Bits() < 16) {
    Refuse("tensor '{}' has dtype {}, but must be BF16, F16 or F32", name, Name(tensor.dtype));
  }
  return *format;
}

Format WideFormatOr(const Case& source, std::string_view name, const Format& fallback) {
  const Tensor* tensor = source.Find(name);
  return tensor == nullptr ? fallback : WideFormat(*tensor, name);
}

std::vector<int64_t> Offsets(const Case& source, std::string_view name, int64_t requests,
                             int64_t total) {
  std::vector<int64_t> offsets = ReadIntegers(
      Shaped(source, name, {requests == kAny ? kAny : requests + 1}, "requests + 1"), name);
  if (offsets.empty() || offsets[0] != 0) Refuse("tensor '{}' must start with 0", name);
  for (size_t i = 1; i < offsets.size(); ++i) {
    if (offsets[i] < offsets[i - 1]) {
      Refuse("tensor '{}' falls from {} to {} at [{}]", name, offsets[i - 1], offsets[i], i);
    }
  }
  if (total != kAny && offsets.back() != total) {
    Refuse("tensor '{}' ends at {}, but there are {}", name, offsets.back(), Count(total, "token"));
  }
  return offsets;
}

std::vector<int64_t> QueryOffsets(const Case& source, int64_t requests, int64_t tokens) {
  if (source.Find("qo_indptr") != nullptr) return Offsets(source, "qo_indptr", requests, tokens);
  if (requests == 0 ? tokens != 0 : tokens % requests != 0) {
    Refuse("{} cannot be dealt evenly among {}: give 'qo_indptr'", Count(tokens, "token"),
           Count(requests, "request"));
  }
  std::vector<int64_t> offsets(requests + 1);
  for (int64_t i = 1; i <= requests; ++i) offsets[i] = i * (tokens / requests);
  return offsets;
}

void StoreFloats(Case& target, const std::string& name, const Format& format, const Shape& shape,
                 std::span<const float> values) {
  const Tensor* old = target.Find(name);
  const bool keeps_shape = old != nullptr && old->Size() == std::ssize(values);
  target.tensors[name] = TensorOfValues(format, keeps_shape ? old->shape : shape, values);
}

}  // namespace lastbit
