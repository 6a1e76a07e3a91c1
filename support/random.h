// Seeded random numbers that are the same on every machine, which <random>'s distributions and
// libm's functions do not promise.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

namespace lastbit {

// SplitMix64 (Steele, Lea and Flood, 2014).
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  // A stream of its own for each `label`.
  Random(uint64_t seed, std::string_view label) : state_(seed) {
    for (const char letter : label) state_ = Bits() ^ static_cast<unsigned char>(letter);
  }

  uint64_t Bits() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
  }

  // Both ends included.
  int64_t Between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(Bits() % static_cast<uint64_t>(high - low + 1));
  }

  double Uniform(double low = 0, double high = 1) {
    return low + (high - low) * (static_cast<double>(Bits() >> 11) * 0x1p-53);
  }

  bool Chance(double probability) { return Uniform() < probability; }

  // Bell-shaped with mean 0 and variance 1: the sum of four uniform numbers.
  double Bell() {
    constexpr double kMean = 2 * 65535.0;
    constexpr double kDeviation = 37837.2272;
    const uint64_t bits = Bits();
    const uint64_t sum =
        (bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48);
    return (static_cast<double>(sum) - kMean) * (1 / kDeviation);
  }

  template <typename T>
  T Pick(const std::vector<T>& choices) {
    return choices[Between(0, std::ssize(choices) - 1)];
  }

  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Between(0, std::ssize(choices) - 1)];
  }

  template <typename T>
  void Shuffle(std::vector<T>& items) {
    for (int64_t i = std::ssize(items) - 1; i > 0; --i) std::swap(items[i], items[Between(0, i)]);
  }

  // The `count` numbers from `first` on, shuffled.
  std::vector<int64_t> Permutation(int64_t count, int64_t first = 0) {
    std::vector<int64_t> numbers(count);
    for (int64_t& number : numbers) number = first++;
    Shuffle(numbers);
    return numbers;
  }

 private:
  uint64_t state_;
};

}  // namespace lastbit
