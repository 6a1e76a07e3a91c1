// The choice of vector instructions. Every target gives the same bits.
#pragma once

#include <cstddef>
#include <new>
#include <vector>

#include "support/names.h"

namespace lastbit {

// `kBaseline` is whatever the compiler targets by default.
enum class SimdTarget { kBaseline, kAvx2, kAvx512 };
constexpr auto NamesOf(SimdTarget) { return Names("baseline", "avx2", "avx512"); }

// Narrowest first.
std::vector<SimdTarget> SupportedSimdTargets();

// The widest supported target, unless SetSimdTarget or the variable LASTBIT_SIMD chose another.
SimdTarget ActiveSimdTarget();
void SetSimdTarget(SimdTarget target);

// Starts arrays on a cache line: a vector load that straddles two costs double.
template <typename T>
struct LineAllocator {
  using value_type = T;
  static constexpr std::align_val_t kAlignment{64};

  LineAllocator() = default;
  template <typename U>
  explicit LineAllocator(const LineAllocator<U>&) {}
  // NOLINTBEGIN(readability-identifier-naming): the standard library fixes these names.
  T* allocate(size_t count) { return static_cast<T*>(operator new(count * sizeof(T), kAlignment)); }
  void deallocate(T* pointer, size_t) { operator delete(pointer, kAlignment); }
  // NOLINTEND(readability-identifier-naming)
  bool operator==(const LineAllocator&) const = default;
};

template <typename T>
using Array = std::vector<T, LineAllocator<T>>;

}  // namespace lastbit
