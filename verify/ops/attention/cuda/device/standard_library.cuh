// NVRTC comes with no standard library. This stands in for every header of it that the formulas
// include, and for support/names.h.
#pragma once

using int64_t = long;
using uint64_t = unsigned long;
using uint32_t = unsigned;
using uint16_t = unsigned short;
using uint8_t = unsigned char;

#define INFINITY (__builtin_bit_cast(float, 0x7F800000U))
#define NAN (__builtin_bit_cast(float, 0x7FC00000U))
#define FLT_MIN 0x1p-126F
#define FLT_MAX 0x1.fffffep127F
#define DBL_MAX 0x1.fffffffffffffp1023

namespace std {

using ::abs, ::ceil, ::exp, ::exp2, ::expm1, ::fabs, ::floor, ::fma, ::hypot, ::llround, ::log;
using ::copysign, ::fmax, ::fmin, ::isfinite, ::isinf, ::isnan, ::log1p, ::pow, ::signbit, ::sqrt,
    ::tanh;

inline bool isnormal(double x) { return isfinite(x) && fabs(x) >= 0x1p-1022; }

template <typename T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
template <typename T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
constexpr T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}

template <typename To, typename From>
constexpr To bit_cast(From from) {
  return __builtin_bit_cast(To, from);
}
inline uint64_t bit_ceil(uint64_t x) { return x <= 1 ? 1 : 1UL << (64 - __clzll(x - 1)); }
inline int countl_zero(uint32_t x) { return __clz(x); }
inline int popcount(uint32_t x) { return __popc(x); }

template <typename T, size_t kSize>
struct array {
  T elements[kSize];

  constexpr size_t size() const { return kSize; }
  constexpr T& operator[](size_t i) { return elements[i]; }
  constexpr const T& operator[](size_t i) const { return elements[i]; }
  constexpr T* begin() { return elements; }
  constexpr const T* begin() const { return elements; }
  constexpr T* end() { return elements + kSize; }
  constexpr const T* end() const { return elements + kSize; }
  constexpr T& front() { return elements[0]; }
  constexpr const T& front() const { return elements[0]; }
  constexpr T& back() { return elements[kSize - 1]; }
  constexpr const T& back() const { return elements[kSize - 1]; }
};
template <typename T, typename... Others>
array(T, Others...) -> array<T, 1 + sizeof...(Others)>;

// No name is read on the GPU. It only takes as much room as the host's.
struct string_view {
  constexpr string_view(const char*) {}
  uint64_t room[2] = {};
};

namespace numbers {
inline constexpr double ln2 = 0x1.62e42fefa39efp-1;
inline constexpr double log2e = 0x1.71547652b82fep0;
}  // namespace numbers

}  // namespace std

namespace lastbit {

template <typename... Spellings>
constexpr auto Names(Spellings...) {
  return std::array<int, sizeof...(Spellings)>{};
}

}  // namespace lastbit
