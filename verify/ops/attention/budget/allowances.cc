#include "verify/ops/attention/budget/allowances.h"

namespace lastbit {

Allowances::Allowances(const TileSums& sums, const Precision& precision)
    : sums_(sums), precision_(precision) {
  for (int lane = 0; lane < sums.size; ++lane) factors_[lane] = Row(lane).FindFactors();
}

Terms Allowances::Allowance(int lane, int channel) const {
  return Row(lane).AllowanceOf(sums_.At(Index(lane, channel)));
}

[[gnu::flatten]] std::vector<Element> Allowances::Elements() const {
  std::vector<Element> elements;
  elements.reserve(static_cast<size_t>(sums_.size) * sums_.width);
  for (int lane = 0; lane < sums_.size; ++lane) {
    const TileRow row = Row(lane);
    for (int channel = 0; channel < sums_.width; ++channel) {
      elements.push_back({row.Out(channel), row.AllowanceOf(row.At(channel)).Total()});
    }
  }
  return elements;
}

Terms Allowances::LseAllowance(int lane, const Format& stored_as) const {
  return Row(lane).LseAllowance(stored_as);
}

}  // namespace lastbit
