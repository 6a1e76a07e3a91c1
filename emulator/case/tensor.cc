#include "emulator/case/tensor.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "numerics/convert.h"
#include "support/gpu.h"

namespace lastbit {
namespace {

// In the order of DType.
constexpr std::array kFloatFormats = {&kFp32, &kFp16,     &kBf16, &kE4m3, &kE4m3Fnuz,
                                      &kE5m2, &kE5m2Fnuz, &kE8m0, &kE2m1};

template <typename Stored, typename Value>
std::vector<Value> ReadAs(const Tensor& tensor) {
  const Tensor packed = Contiguous(tensor);
  std::vector<Value> values(packed.Size());
  for (size_t i = 0; i < values.size(); ++i) {
    Stored stored;
    std::memcpy(&stored, packed.data + i * sizeof stored, sizeof stored);
    values[i] = static_cast<Value>(stored);
  }
  return values;
}

std::byte* Gather(const Tensor& tensor, int axis, const std::byte* from, std::byte* to) {
  const int64_t size = ElementSize(tensor.dtype);
  if (axis == tensor.Rank()) return std::copy_n(from, size, to);
  if (axis == tensor.Rank() - 1 && tensor.strides[axis] == 1) {
    return std::copy_n(from, size * tensor.shape[axis], to);
  }
  for (int64_t i = 0; i < tensor.shape[axis]; ++i) {
    to = Gather(tensor, axis + 1, from + i * tensor.strides[axis] * size, to);
  }
  return to;
}

}  // namespace

int ElementSize(DType dtype) {
  using enum DType;
  if (dtype == kF64 || dtype == kC64 || dtype == kU64 || dtype == kI64) return 8;
  if (dtype == kF32 || dtype == kU32 || dtype == kI32) return 4;
  if (dtype == kF16 || dtype == kBf16 || dtype == kU16 || dtype == kI16) return 2;
  return 1;
}

const Format* FormatOf(DType dtype) {
  const auto index = static_cast<size_t>(dtype);
  return index < kFloatFormats.size() ? kFloatFormats[index] : nullptr;
}

DType DTypeOf(const Format& format) {
  const auto* found = std::find_if(kFloatFormats.begin(), kFloatFormats.end(),
                                   [&](const Format* known) { return *known == format; });
  return static_cast<DType>(found - kFloatFormats.begin());
}

int64_t Tensor::Size() const {
  int64_t size = 1;
  for (const int64_t extent : shape) size *= extent;
  return size;
}

bool Tensor::IsContiguous() const {
  const Shape packed = ContiguousStrides(shape);
  for (int axis = 0; axis < Rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != packed[axis]) return Size() == 0;
  }
  return true;
}

std::span<const std::byte> Tensor::Extent() const {
  if (Size() == 0) return {data, 0};
  int64_t lowest = 0;
  int64_t highest = 0;
  for (int axis = 0; axis < Rank(); ++axis) {
    (strides[axis] < 0 ? lowest : highest) += (shape[axis] - 1) * strides[axis];
  }
  const int64_t size = ElementSize(dtype);
  return {data + lowest * size, static_cast<size_t>((highest - lowest + 1) * size)};
}

Shape ContiguousStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return strides;
}

Tensor TensorOfBytes(DType dtype, Shape shape, std::vector<std::byte> bytes) {
  const auto owner = std::make_shared<std::vector<std::byte>>(std::move(bytes));
  Shape strides = ContiguousStrides(shape);
  Tensor tensor{dtype, std::move(shape), std::move(strides), owner->data(), owner};
  if (tensor.Size() * ElementSize(dtype) != std::ssize(*owner)) {
    throw std::logic_error("a tensor's bytes do not fill its shape");
  }
  return tensor;
}

Tensor TensorOfCodes(DType dtype, Shape shape, std::span<const uint8_t> codes) {
  const auto bytes = std::as_bytes(codes);
  return TensorOfBytes(dtype, std::move(shape), {bytes.begin(), bytes.end()});
}

Tensor TensorOfIntegers(Shape shape, std::span<const int64_t> values) {
  const bool narrow = std::all_of(values.begin(), values.end(),
                                  [](int64_t value) { return std::in_range<int32_t>(value); });
  static_assert(std::endian::native == std::endian::little, "as case files are");
  const size_t size = narrow ? sizeof(int32_t) : sizeof(int64_t);
  std::vector<std::byte> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * size], &values[i], size);
  return TensorOfBytes(narrow ? DType::kI32 : DType::kI64, std::move(shape), std::move(bytes));
}

Tensor TensorOfValues(const Format& format, Shape shape, std::span<const float> values) {
  std::vector<std::byte> bytes(values.size() * ElementSize(DTypeOf(format)));
  EncodeArray(values, format, Overflow::kNonFinite, bytes.data());
  return TensorOfBytes(DTypeOf(format), std::move(shape), std::move(bytes));
}

Tensor Contiguous(const Tensor& tensor) {
  if (tensor.gpu != nullptr) {
    const std::span<const std::byte> extent = tensor.Extent();
    const auto copy = std::make_shared<std::vector<std::byte>>(extent.size());
    tensor.gpu->Fetch(extent.data(), *copy);
    return Contiguous({tensor.dtype, tensor.shape, tensor.strides,
                       copy->data() + (tensor.data - extent.data()), copy});
  }
  if (tensor.IsContiguous()) return tensor;
  std::vector<std::byte> bytes(tensor.Size() * ElementSize(tensor.dtype));
  Gather(tensor, 0, tensor.data, bytes.data());
  return TensorOfBytes(tensor.dtype, tensor.shape, std::move(bytes));
}

Tensor Reshaped(const Tensor& tensor, const Shape& shape) {
  // Adding or dropping axes of size 1 keeps the other strides.
  Tensor view = tensor;
  view.shape = shape;
  view.strides.assign(shape.size(), 1);
  int from = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    while (from < tensor.Rank() && tensor.shape[from] == 1) ++from;
    if (from == tensor.Rank() || tensor.shape[from] != shape[axis]) {
      view = tensor.IsContiguous() ? tensor : Contiguous(tensor);
      view.shape = shape;
      view.strides = ContiguousStrides(shape);
      break;
    }
    view.strides[axis] = tensor.strides[from++];
  }
  if (view.Size() != tensor.Size()) throw std::logic_error("a reshape changes a tensor's size");
  return view;
}

Tensor Transposed(Tensor tensor, int axis, int other_axis) {
  std::swap(tensor.shape[axis], tensor.shape[other_axis]);
  std::swap(tensor.strides[axis], tensor.strides[other_axis]);
  return tensor;
}

std::vector<int64_t> ReadIntegers(const Tensor& tensor, std::string_view name) {
  if (tensor.dtype == DType::kI32) return ReadAs<int32_t, int64_t>(tensor);
  if (tensor.dtype == DType::kI64) return ReadAs<int64_t, int64_t>(tensor);
  Refuse("tensor '{}' has dtype {}, but must be I32 or I64", name, Name(tensor.dtype));
}

std::vector<float> ReadFloats(const Tensor& tensor, std::string_view name) {
  if (tensor.dtype == DType::kF64) return ReadAs<double, float>(tensor);
  const Format* format = FormatOf(tensor.dtype);
  if (format == nullptr || *format == kE2m1) {
    Refuse("tensor '{}' has dtype {}, but must hold floats", name, Name(tensor.dtype));
  }
  const Tensor packed = Contiguous(tensor);
  std::vector<float> values(packed.Size());
  DecodeArray(packed.data, *format, values);
  return values;
}

}  // namespace lastbit
