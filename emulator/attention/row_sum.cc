#include "emulator/attention/row_sum.h"

#include <algorithm>

namespace lastbit {
namespace {

Lanes Add(Lanes a, const Lanes& b) {
  for (int row = 0; row < kTileRows; ++row) a[row] += b[row];
  return a;
}

Lanes Sum(Reduction order, std::span<Lanes> terms) {
  return terms.empty() ? Lanes{} : Reduce(order, terms, Add);
}

void MultiplyBy(const Lanes& factor, Lanes& lanes) {
  for (int row = 0; row < kTileRows; ++row) lanes[row] *= factor[row];
}

}  // namespace

RowSum::RowSum(const Recipe& recipe, const Instruction& instruction, MultiplyFunction multiply)
    : recipe_(recipe),
      instruction_(instruction),
      multiply_(multiply),
      group_keys_(recipe.sum_group > 0 ? std::min(recipe.sum_group, recipe.tile) : recipe.tile),
      groups_((recipe.tile + group_keys_ - 1) / group_keys_),
      warps_(recipe.sum_warps > 0 ? std::min(recipe.sum_warps, groups_) : groups_),
      lanes_(recipe.sum_terms == SumTerms::kMatrixUnit ? 1
                                                       : std::min(recipe.sum_lanes, group_keys_)),
      ones_(recipe.sum_terms == SumTerms::kMatrixUnit ? group_keys_ : 0, 1.0F),
      sums_(recipe.sum_each_tile ? 1 : warps_ * lanes_) {}

void RowSum::CollectTerms(std::span<const float> weights, int warp, int lane) {
  terms_.clear();
  if (recipe_.sum_terms == SumTerms::kMatrixUnit) {
    return AddWithMatrixUnit(weights, warp, terms_.emplace_back());
  }
  const int run = recipe_.sum_run;
  bool completes_pair = false;
  for (int group = warp; group < groups_; group += warps_) {
    const int end = std::min<int>((group + 1) * group_keys_, std::ssize(weights) / kTileRows);
    for (int first = group * group_keys_ + lane * run; first < end; first += lanes_ * run) {
      for (ptrdiff_t key = first; key < std::min(first + run, end); ++key) {
        Lanes weight;
        std::copy_n(&weights[key * kTileRows], kTileRows, weight.begin());
        if (completes_pair) {
          terms_.back() = Add(terms_.back(), weight);
        } else {
          terms_.push_back(weight);
        }
        completes_pair = recipe_.sum_terms == SumTerms::kPairs && !completes_pair;
      }
    }
  }
}

void RowSum::AddWithMatrixUnit(std::span<const float> weights, int group, Lanes& sum) const {
  const ptrdiff_t first = ptrdiff_t{group} * group_keys_;
  const int depth = std::min<int>(group_keys_, std::ssize(weights) / kTileRows - first);
  if (depth <= 0) return;
  multiply_({instruction_.unit, instruction_.operands, &weights[first * kTileRows], ones_.data(),
             depth, 1, depth, 1},
            sum.data());
}

void RowSum::Fold(const Lanes& factor, std::span<Lanes> terms, Reduction order, Lanes& sum) const {
  const SumUpdate update = recipe_.sum_update;
  const bool running = update == SumUpdate::kRunning || update == SumUpdate::kRunningFused;
  const bool fused = update == SumUpdate::kFused || update == SumUpdate::kRunningFused;
  const Lanes first = running && !terms.empty() ? terms[0] : Sum(order, terms);
  for (int row = 0; row < kTileRows; ++row) {
    sum[row] =
        fused ? std::fma(sum[row], factor[row], first[row]) : sum[row] * factor[row] + first[row];
  }
  for (size_t i = 1; running && i < terms.size(); ++i) sum = Add(sum, terms[i]);
}

void RowSum::Update(const Lanes& factor, std::span<const float> weights) {
  if (recipe_.sum_each_tile) {
    std::vector<Lanes> of_groups(warps_);
    std::vector<Lanes> of_lanes(lanes_);
    for (int warp = 0; warp < warps_; ++warp) {
      for (int lane = 0; lane < lanes_; ++lane) {
        CollectTerms(weights, warp, lane);
        of_lanes[lane] = Sum(Reduction::kSequential, terms_);
      }
      of_groups[warp] = Sum(recipe_.lane_order, of_lanes);
    }
    return Fold(factor, of_groups, recipe_.group_order, sums_[0]);
  }
  for (int index = 0; index < std::ssize(sums_); ++index) {
    if (recipe_.sum_terms == SumTerms::kMatrixUnit) {
      MultiplyBy(factor, sums_[index]);
      AddWithMatrixUnit(weights, index, sums_[index]);
    } else {
      CollectTerms(weights, index / lanes_, index % lanes_);
      Fold(factor, terms_, Reduction::kSequential, sums_[index]);
    }
  }
}

void RowSum::Scale(const Lanes& factor) {
  for (Lanes& sum : sums_) MultiplyBy(factor, sum);
}

Lanes RowSum::Total() const {
  if (recipe_.sum_each_tile) return sums_[0];
  std::vector<Lanes> sums = sums_;
  std::vector<Lanes> of_groups;
  for (size_t first = 0; first < sums.size(); first += lanes_) {
    of_groups.push_back(Sum(recipe_.lane_order, std::span(sums).subspan(first, lanes_)));
  }
  return Sum(recipe_.group_order, of_groups);
}

}  // namespace lastbit
