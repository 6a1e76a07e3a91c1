#include "verify/engine/call_facts.h"

#include <algorithm>

#include "support/random.h"

namespace lastbit {

CallFacts::CallFacts(std::span<const float> row_ratios, int64_t row_count) {
  std::vector<int64_t> failing;
  std::vector<int64_t> passing;
  for (int64_t row = 0; row < row_count; ++row) {
    (row < std::ssize(row_ratios) && row_ratios[row] > 1 ? failing : passing).push_back(row);
  }
  // One row at random from each of equal parts: even steps could all meet the same head.
  Random random(0);
  const auto sample = [&](const std::vector<int64_t>& from, int64_t room) {
    const int64_t size = std::ssize(from);
    const int64_t count = std::min(size, room);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t at = random.Between(i * size / count, (i + 1) * size / count - 1);
      rows.push_back(from[i == 0 ? 0 : i + 1 == count ? size - 1 : at]);
    }
  };
  constexpr int64_t kRoom = kMostSampledRows;
  sample(failing, std::max(kRoom / 2, kRoom - std::ssize(passing)));
  for (size_t i = 0; i < rows.size(); ++i) failed.set(i);
  sample(passing, kRoom - std::ssize(rows));
}

void CallFacts::AddFlag(std::string name, std::string text, std::string opposite, bool value,
                        Property::Kind kind) {
  facts.push_back(
      {{std::move(name), kind, Property::Scope::kCall, std::move(text), std::move(opposite)},
       {value ? 1.0 : 0.0}});
}

void CallFacts::AddCount(std::string name, std::string subject, int64_t value) {
  facts.push_back(
      {{std::move(name), Property::Kind::kCount, Property::Scope::kCall, std::move(subject)},
       {static_cast<double>(value)}});
}

}  // namespace lastbit
