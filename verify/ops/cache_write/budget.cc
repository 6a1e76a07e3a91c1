#include "verify/ops/cache_write/budget.h"

#include <algorithm>

#include "emulator/attention/problem.h"
#include "emulator/cache/cache_writer.h"
#include "support/parallel.h"

namespace lastbit {
namespace {

// In roundings of fp32. A division or a reciprocal square root may be off by two ulps.
constexpr int kDivision = 4;
constexpr int kSquareRoot = 2;

// The floors that known writers put under an fp32 scale, or under the largest magnitude before it
// is divided by `most`.
std::array<double, 7> ScaleFloors(double most) {
  return {0, kFp32.MinNormal(), 1e-4, 1e-12 / most, 1e-10 / most, 1e-8 / most, 1e-4 / most};
}

bool Holds(const Format& format, double value) {
  return RoundTo(value, format, Rounding::kNearestEven, Overflow::kNonFinite) == value;
}

Ball Larger(Ball a, Ball b) {
  return BallBetween(std::max(a.Low(), b.Low()), std::max(a.High(), b.High()));
}

// Whether `scale` is a value in `wanted`, or the power of two above one, as `rule` allows.
bool FollowsFrom(Ball wanted, std::optional<Fp8Scale> rule, float scale) {
  if (scale < wanted.Low()) return false;
  const bool as_exact = scale <= wanted.High();
  const bool as_power = scale == Pow2(ExponentOf(scale)) && scale < 2 * wanted.High();
  if (!rule) return as_exact || as_power;
  return *rule == Fp8Scale::kExact ? as_exact : as_power;
}

Ball Product(Ball a, Ball b, std::optional<Format> eager) {
  const Ball product = MaybeRounded(a * b, kFp32);
  return eager ? MaybeRounded(product, *eager) : product;
}

Ball LargestOf(std::span<const Ball> values) {
  double low = 0;
  double high = 0;
  for (const Ball& value : values) {
    low = std::max(low, std::fabs(value.value) - value.radius);
    high = std::max(high, value.Magnitude());
  }
  return BallBetween(low, high);
}

// Whether some largest magnitude in the ball gives this scale, by the case's rule or else by any.
bool FitsRule(const CacheWrite& write, const RowPart& part, Ball largest, float scale,
              std::optional<Format> eager) {
  if (!std::isfinite(scale) || scale < 0) return false;
  if (largest.High() == 0) return true;
  if (part.group_scales.value().format == kE8m0) {
    const auto scale_of = [&](double magnitude, MxScale unstated) {
      return Decode(MxScaleCode(static_cast<float>(magnitude), part.format,
                                write.mx_scale.value_or(unstated)),
                    kE8m0);
    };
    // Rounding up is done by an fp32 division.
    if (write.mx_scale == MxScale::kRoundUp) largest = WithRelativeError(largest, Gamma(kDivision));
    return scale >= scale_of(largest.Low(), MxScale::kFloor) &&
           scale <= scale_of(largest.High(), MxScale::kCeil);
  }
  const Ball exact = WithRelativeError(largest * Ball{1 / part.format.Max()}, Gamma(kDivision));
  for (const double known : ScaleFloors(part.format.Max())) {
    const Ball floor = WithRelativeError({known}, Gamma(kDivision + 1));
    if (FollowsFrom(Larger(exact, floor), write.fp8_scale, scale)) return true;
    // Plain PyTorch keeps the floor and the quotient in the model's type.
    if (!eager || scale == 0 || !Holds(*eager, scale)) continue;
    const Ball rounded = Rounded(Larger(exact, WithRelativeError(floor, eager->UnitRoundoff())),
                                 *eager, Overflow::kSaturate);
    if (FollowsFrom(rounded, write.fp8_scale, scale)) return true;
  }
  return false;
}

// The stored element, before it is multiplied by its scale again.
Ball Code(Ball value, const RowPart& part, float scale, std::optional<Format> eager) {
  if (part.format.Bits() > 8) {
    const bool is_copy = value.radius == 0 && Holds(part.format, value.value);
    return is_copy ? value : MaybeRounded(value, part.format);
  }
  if (value.Magnitude() == 0) return value;
  value = WithRelativeError(value * Ball{1.0 / scale}, Gamma(kDivision));
  // A group's quotients have the model's type only if its scale has. A power of two rounds none.
  if (eager && (!part.group_scales || (Holds(*eager, scale) && scale != Pow2(ExponentOf(scale))))) {
    value = MaybeRounded(value, *eager);
  }
  const double most = part.format.Max();
  if (std::fabs(value.value) - value.radius >= most) return {std::copysign(most, value.value)};
  return MaybeRounded({std::clamp(value.value, -most, most), value.radius}, part.format);
}

void JudgeSlot(const CacheWrite& write, const CacheImage& after, int64_t token,
               std::span<const Ball> row, std::optional<Format> eager, ElementJudge& judge) {
  const int64_t slot = write.slots[token];
  const int64_t judged_row = judge.FirstRowOf(token);
  std::vector<float> codes(write.width);
  std::vector<float> scales(write.width);
  after.Rows().ReadElements(slot, codes);
  after.Rows().ReadScales(slot, scales);
  int first = 0;
  for (const RowPart& part : after.Rows().parts) {
    const int end = first + part.width;
    const int group = part.group_scales ? part.group_scales->group : part.width;
    for (; first < end; first = std::min(first + group, end)) {
      const auto values = row.subspan(first, std::min(group, end - first));
      const Ball largest = LargestOf(values);
      if (part.group_scales && !FitsRule(write, part, largest, scales[first], eager)) {
        judge.Reject(judged_row, [&] {
          return Text(
              "slot {} has the scale {} from dim {} on, which does not fit a largest "
              "magnitude of {:.6g}",
              slot, scales[first], first, largest.value);
        });
        continue;
      }
      for (int dim = first; dim < first + std::ssize(values); ++dim) {
        // Under a scale of 0, every finite code stands for 0.
        if (part.group_scales && scales[dim] == 0 && std::isfinite(codes[dim])) codes[dim] = 0;
        judge.Compare({"cache", part.format, "dim", false}, judged_row, dim, codes[dim],
                      Code(row[dim], part, scales[dim], eager));
      }
    }
  }
}

bool SameSlot(const CacheImage& before, const CacheImage& after, int64_t slot) {
  for (size_t i = 0; i < before.Rows().parts.size(); ++i) {
    const RowPart& old = before.Rows().parts[i];
    const RowPart& now = after.Rows().parts[i];
    if (!std::ranges::equal(CodesOf(old, slot), CodesOf(now, slot)) ||
        !std::ranges::equal(GroupScalesOf(old, slot), GroupScalesOf(now, slot))) {
      return false;
    }
  }
  return true;
}

}  // namespace

void Normalize(std::span<Ball> x, std::span<const float> gamma, float epsilon,
               std::optional<Format> eager) {
  double low = 0;
  double high = 0;
  for (const Ball& value : x) {
    const double least = std::max(std::fabs(value.value) - value.radius, 0.0);
    low += least * least;
    high += value.Magnitude() * value.Magnitude();
  }
  const auto count = static_cast<double>(x.size());
  // A square, its adds, the division by the count and the add of epsilon.
  const Ball mean = WithRelativeError(BallBetween(low / count + epsilon, high / count + epsilon),
                                      Gamma(count + kDivision + 1));
  const Ball factor =
      WithRelativeError(BallBetween(1 / std::sqrt(mean.High()), 1 / std::sqrt(mean.Low())),
                        Gamma(kSquareRoot + kDivision));
  for (size_t i = 0; i < x.size(); ++i) {
    // Relative, since a kernel may multiply the three in any order.
    const Ball product = WithRelativeError(x[i] * factor, Gamma(2));
    x[i] = (eager ? MaybeRounded(product, *eager) : product) * Ball{gamma[i]};
  }
}

void Rotate(const Rope& rope, int64_t token, std::span<Ball> x, std::optional<Format> eager) {
  const std::vector<Ball> old(x.begin(), x.end());
  for (int i = 0; i < rope.width; ++i) {
    const Rotation rotation = rope.Of(token, i);
    x[i] = MaybeRounded(Product(old[rotation.own], {rotation.cos}, eager) +
                            Product(old[rotation.other], {rotation.signed_sin}, eager),
                        kFp32);
  }
}

void JudgeCache(const Case& source, const CacheWrite& write, std::vector<Ball> rows, bool eager,
                int threads, ElementJudge& judge) {
  const CacheImage before = CacheBefore(source, write);
  const CacheImage after(source, kAfter, write.width);
  const std::optional<Format> rounded = eager ? std::optional(write.model_format) : std::nullopt;
  ParallelFor(std::ssize(write.slots), threads, [&](int64_t token) {
    if (write.slots[token] == kNoKey) return;
    const std::span<Ball> row = std::span(rows).subspan(token * write.width, write.width);
    if (!write.gamma.empty()) {
      Normalize(row.subspan(write.latent_start, write.gamma.size()), write.gamma, write.epsilon,
                rounded);
    }
    Rotate(write.rope, token, row.subspan(write.rope_start, write.rope.width), rounded);
    // A row may pass through the model's type on its way into a cache of another.
    auto value = row.begin();
    for (const RowPart& part : after.Rows().parts) {
      for (const auto end = value + part.width; value != end; ++value) {
        if (part.format == write.model_format || value->radius == 0) continue;
        *value = MaybeRounded(*value, write.model_format);
      }
    }
    JudgeSlot(write, after, token, row, rounded, judge);
  });

  std::vector<bool> written(before.Slots());
  for (const int64_t slot : write.slots) {
    if (slot != kNoKey) written[slot] = true;
  }
  std::vector<int64_t> changed;
  for (int64_t slot = 0; slot < before.Slots(); ++slot) {
    if (!written[slot] && !SameSlot(before, after, slot)) changed.push_back(slot);
  }
  judge.CheckWhole(changed.empty()
                       ? ""
                       : Text("{} changed that no token maps to, the first being slot {}",
                              Count(std::ssize(changed), "slot"), changed.front()));
}

}  // namespace lastbit
