#include "verify/ops/attention/suite/design.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace lastbit::suite {
namespace {

// The rope part of a key with a designed score. The rest of it is noise that queries ignore.
constexpr int kRadix = 8;  // Digits run from -4 to 4.
constexpr int kMostDigits = 5;
constexpr int kOffsetAt = kMostDigits;
constexpr int kJitterAt = kOffsetAt + 1;  // Makes every row's weights its own.
constexpr int kJitterWidth = 2;
constexpr int kGroupAt = 32;  // A group is two octal digits, each marked in eight elements.
constexpr int kMostGroups = 64;
constexpr float kMark = 4;

// Exact scores use the rope elements before the groups' marks, which hold digits from -4 to 4.
constexpr int kWholeTerms = 8;
constexpr double kWholeDeviation = 11.5;  // Of 8 such digits, each times 1 or 2 of either sign.
constexpr double kStraddle = 0.012;

// Keys of other groups score this much lower: together they weigh under 0.1%.
constexpr double kGroupGap = 12;

// With more keys than this to a channel, one of them would be lost in the rounding.
constexpr int64_t kKeysPerChannel = 4;

// Witness channels that the first and last keys have to themselves.
constexpr int kReservedChannels = kEdgeKeys + 1;

constexpr int kEveryGroup = -1;

float Digit(Random& random) { return static_cast<float>(random.Between(-4, 4)); }

}  // namespace

void PlaceRope(std::span<const float> rope, std::span<float> row) {
  constexpr size_t kMarks = 16;
  const std::span<float> end = row.last(std::min(row.size(), rope.size()));
  std::ranges::copy(rope.first(end.size()), end.begin());
  if (end.size() >= kGroupAt + kMarks) return;
  std::ranges::copy(rope.subspan(kGroupAt, kMarks), end.last(kMarks).begin());
}

Design::Design(const Scenario& scenario) : scenario_(scenario), levels_(scenario.value_width) {
  const bool large_offset = std::fabs(scenario.score_offset) > 1000;
  // Each element of a query that is not zero widens the budget by a share of the offset.
  digits_ = large_offset ? 1 : kMostDigits;
  const bool wide_cache = scenario.types.cache == "bf16" || scenario.types.cache == "fp16";
  offset_element_ = large_offset && wide_cache ? 256 : kMark;

  const int rows_per_key = std::min(scenario.heads / scenario.kv_heads, kMostGroups);
  if (scenario.values == Values::kWitness && scenario.scores == Scores::kUniform) {
    const int64_t wanted = scenario.Longest() / (kKeysPerChannel * scenario.value_width);
    groups_ = static_cast<int>(std::clamp<int64_t>(wanted, 1, rows_per_key));
  }
  if (scenario.scores == Scores::kWhole) {
    // As far as the rows allow, each key has a channel to itself.
    const int64_t wanted = scenario.Longest() / (scenario.value_width - kReservedChannels) + 1;
    groups_ = static_cast<int>(std::min<int64_t>(wanted, rows_per_key));
  }
  if (scenario.scores == Scores::kWhole || scenario.scores == Scores::kStraddling) digits_ = 0;
  Random random(scenario.seed, "levels");
  // Evenly spaced, so that no two channels round alike, and low in their binade, where an ulp is
  // largest: both sharpen the test of bias.
  for (size_t i = 0; i < levels_.size(); ++i) {
    const double level = 2 + (static_cast<double>(i) + 0.5) / static_cast<double>(levels_.size());
    levels_[i] = static_cast<float>(random.Pick({-1, 1}) * level);
  }
  random.Shuffle(levels_);
}

// From 0 to 1.
double Design::ScoreShare(int64_t position, int64_t length, Random& random) const {
  const double along = static_cast<double>(position) / static_cast<double>(scenario_.Longest());
  const auto strong_at = [&](int64_t strong) { return position == strong ? 1.0 : 0.0; };
  switch (scenario_.scores) {
    case Scores::kRising:
      return along;
    case Scores::kFalling:
      return 1 - along;
    case Scores::kTied:
      return random.Pick({0.0, 0.5, 1.0});
    case Scores::kStrongFirst:
      return strong_at(0);
    case Scores::kStrongMiddle:
      return strong_at(length / 2);
    case Scores::kStrongLast:
      return strong_at(length - 1);
    case Scores::kStrongDecoys:
      return 0;
    default:
      return random.Uniform();
  }
}

void Design::Latent(int64_t position, int64_t length, int64_t strand, Random& random,
                    std::span<float> latent) const {
  const int width = scenario_.value_width;
  if (scenario_.values == Values::kWitness) {
    const int common = width - kReservedChannels;
    // A step of 37 spreads even a short row over all the channels.
    int64_t channel = (position / groups_ * 37 + strand * 11) % common;
    if (position == 0) channel = common;
    if (length - position <= kEdgeKeys) channel = width - (length - position);
    std::fill(latent.begin(), latent.end(), 0.0F);
    latent[channel] = static_cast<float>(levels_[channel] * random.Uniform(0.75, 1.25));
    return;
  }
  const double side = scenario_.values == Values::kCancelling && 2 * position >= length ? -1 : 1;
  double size = 1;
  double noise = 0;
  for (int channel = 0; channel < width; ++channel) {
    if (channel % 32 == 0) size = random.Pick({0.3, 0.6, 1.2, 2.2});
    if (scenario_.values == Values::kDense) {
      latent[channel] = static_cast<float>(size * random.Bell());
    } else {
      // Neighbours err in opposite ways, so that no key is larger than another as a whole.
      noise = channel % 2 == 0 ? random.Bell() / 128 : -noise;
      latent[channel] = static_cast<float>(side * levels_[channel] * (1 + noise));
    }
  }
}

void Design::Rope(double share, int group, Random& random, std::span<float> rope) const {
  const bool designed = scenario_.scores != Scores::kRandom;
  for (float& element : rope)
    element = designed ? Digit(random) : static_cast<float>(random.Bell());
  if (scenario_.score_offset != 0) rope[kOffsetAt] = offset_element_;
  if (!designed) return;
  double rest = (share - 0.5) * kRadix;
  for (int i = 0; i < digits_; ++i) {
    rope[i] = static_cast<float>(std::floor(rest + 0.5));
    rest = (rest - rope[i]) * kRadix;
  }
  for (int i = 0; groups_ > 1 && i < 16; ++i) {
    const bool member = group == kEveryGroup || i % 8 == (i < 8 ? group % 8 : group / 8);
    rope[kGroupAt + i] = member ? 0 : -kMark;
  }
}

bool Design::IsBehindWindow(int64_t position, int64_t length) const {
  const Rules& rules = scenario_.rules;
  if (rules.unseen != Unseen::kDecoys || rules.window_left == kNoWindow || rules.top_left)
    return false;
  const auto request = std::ranges::find(scenario_.lengths, length) - scenario_.lengths.begin();
  return position < length - scenario_.Tokens(request) - rules.window_left;
}

void Design::Key(int64_t position, int64_t length, int64_t strand, Random& random,
                 std::span<float> key) const {
  if (IsBehindWindow(position, length)) return Decoy(random, key);
  Latent(position, length, strand, random, key.first(scenario_.value_width));
  const bool edge = position == 0 || length - position <= kEdgeKeys;
  Rope(ScoreShare(position, length, random),
       edge ? kEveryGroup : static_cast<int>(position % groups_), random, key.last(kRopeWidth));
  if (scenario_.scores != Scores::kStraddling) return;
  const std::span<float> rope = key.last(kRopeWidth);
  rope[0] = rope[1] = position % 2 == 0 ? 0 : -kMark;
  rope[2] = position % 2 == 0 ? 0 : static_cast<float>(position % 4 - 2);
}

void Design::MarkGroup(int64_t row, double weight, std::span<float> rope) const {
  if (groups_ == 1) return;
  const auto group = static_cast<int>(row % groups_);
  rope[kGroupAt + group % 8] = rope[kGroupAt + 8 + group / 8] = static_cast<float>(weight);
}

// `unit` makes a product a score.
void Design::ExactQuery(double unit, int64_t row, Random& random, std::span<float> rope) const {
  if (scenario_.scores == Scores::kStraddling) {
    // The second element fills the steps between the first's fp8 numbers.
    rope[0] = static_cast<float>(random.Uniform(0.7, 1.4) / kMark * unit);
    rope[1] = static_cast<float>(random.Uniform(0, 0.125) / kMark * unit);
    rope[2] = static_cast<float>(kStraddle * unit);
    return;
  }
  // Elements that differ by powers of two stay so in any format.
  const double step = scenario_.score_range / kWholeDeviation;
  for (int i = 0; i < kWholeTerms; ++i)
    rope[i] = static_cast<float>(random.Pick({-2, -1, 1, 2}) * step * unit);
  MarkGroup(row, Pow2(ExponentOf(kGroupGap / kMark / step) + 1) * step * unit, rope);
}

void Design::Decoy(Random& random, std::span<float> key) const {
  for (int channel = 0; channel < scenario_.value_width; ++channel) {
    key[channel] = channel % 4 == 0 ? -1.5F * levels_[channel] : 0;
  }
  Rope(1, kEveryGroup, random, key.last(kRopeWidth));
}

void Design::Query(int64_t row, const Gains& gains, Random& random, std::span<float> query) const {
  if (query.size() < kRopeWidth) {
    std::array<float, kRopeWidth> whole;
    Query(row, gains, random, whole);
    return PlaceRope(whole, query);
  }
  const bool apart = scenario_.key_width > 0;
  const int width = static_cast<int>(query.size()) - kRopeWidth;
  const double rope_unit = 1 / (scenario_.sm_scale * gains.rope);
  const std::span<float> rope = query.last(kRopeWidth);
  std::fill(query.begin(), query.end(), 0.0F);
  if (scenario_.scores == Scores::kRandom) {
    const double of_values = scenario_.values == Values::kWitness ? 9 : 1.7 * width;
    const double latent_energy = apart ? width : of_values;
    const double size = scenario_.score_range / std::sqrt(latent_energy + kRopeWidth);
    for (int i = 0; i < width + kRopeWidth; ++i) {
      const double unit = i < width && !apart ? 1 / (scenario_.sm_scale * gains.latent) : rope_unit;
      query[i] = static_cast<float>(size * unit * random.Bell());
    }
  } else if (digits_ == 0) {
    ExactQuery(rope_unit, row, random, rope);
  } else {
    double weight = scenario_.score_range * random.Uniform(0.8, 1.1) * rope_unit;
    for (int i = 0; i < digits_; ++i) rope[i] = static_cast<float>(weight /= kRadix);
    // Every second row keeps the design's ties and ramps exact.
    for (int i = 0; row % 2 == 1 && scenario_.score_range > 0 && i < kJitterWidth; ++i) {
      rope[kJitterAt + i] = static_cast<float>(random.Bell() / 16 * rope_unit);
    }
    MarkGroup(row, kGroupGap / kMark * rope_unit, rope);
  }
  if (scenario_.score_offset != 0) {
    const int sign =
        scenario_.offset_by_row ? Random(scenario_.seed + row, "offset").Pick({-1, 0, 1}) : 1;
    rope[kOffsetAt] =
        static_cast<float>(sign * scenario_.score_offset / offset_element_ * rope_unit);
  }
}

}  // namespace lastbit::suite
