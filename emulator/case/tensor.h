// A typed, strided view of bytes that keeps them alive.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "numerics/format.h"
#include "support/names.h"

namespace lastbit {

class Gpu;

// Spelt as in safetensors. One element of kF4 is a byte: a pair of e2m1 codes.
// clang-format off
enum class DType {
  kF32, kF16, kBf16, kE4m3, kE4m3Fnuz, kE5m2, kE5m2Fnuz, kE8m0, kF4,
  kF64, kC64, kBool, kU8, kI8, kU16, kI16, kU32, kI32, kU64, kI64,
};
constexpr auto NamesOf(DType) {
  return Names("F32", "F16", "BF16", "F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ", "F8_E8M0", "F4",
               "F64", "C64", "BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64");
}
// clang-format on

int ElementSize(DType dtype);

// Null for the types that are not one of lastbit's formats.
const Format* FormatOf(DType dtype);
DType DTypeOf(const Format& format);

using Shape = std::vector<int64_t>;

struct Tensor {
  DType dtype = DType::kF32;
  Shape shape;
  Shape strides;  // In elements.
  const std::byte* data = nullptr;
  std::shared_ptr<const void> owner;
  // If given, `data` is in its memory, which only the CUDA judge and Contiguous read.
  const Gpu* gpu = nullptr;

  int Rank() const { return static_cast<int>(shape.size()); }
  int64_t Size() const;
  bool IsContiguous() const;
  // From its lowest byte to its highest.
  std::span<const std::byte> Extent() const;
};

Shape ContiguousStrides(const Shape& shape);

// Each of these makes a contiguous tensor that owns its bytes.
Tensor TensorOfBytes(DType dtype, Shape shape, std::vector<std::byte> bytes);
Tensor TensorOfCodes(DType dtype, Shape shape, std::span<const uint8_t> codes);
Tensor TensorOfIntegers(Shape shape, std::span<const int64_t> values);  // I32 if all fit.
// Rounds to nearest even. `format` is at least a byte wide.
Tensor TensorOfValues(const Format& format, Shape shape, std::span<const float> values);

// These copy only if the strides leave no other way, and then into host memory. Contiguous also
// fetches a tensor that is on a GPU.
Tensor Contiguous(const Tensor& tensor);
Tensor Reshaped(const Tensor& tensor, const Shape& shape);
Tensor Transposed(Tensor tensor, int axis, int other_axis);

// All elements in row-major order. A tensor of the wrong kind is refused under `name`.
std::vector<int64_t> ReadIntegers(const Tensor& tensor, std::string_view name);
std::vector<float> ReadFloats(const Tensor& tensor, std::string_view name);

}  // namespace lastbit
