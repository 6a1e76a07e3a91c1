#include "verify/identify/probe_requests.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

namespace lastbit {
namespace {

// The keys that hold a vernier's values. They have the top score of 0 and so a weight of exactly 1,
// and their values add up to any chosen fp32 number.
constexpr int64_t kReaders = 3;

constexpr int kDigits = 3;  // 16-bit numbers that hold the bits of an fp32 one.

}  // namespace

float* RequestDesigner::Query(ProbeRequest& request, int pattern) const {
  return &request.queries[static_cast<size_t>(pattern) * shape_.qk_width];
}

float* RequestDesigner::Key(ProbeRequest& request, int64_t key) const {
  return &request.keys[key * shape_.qk_width];
}

float RequestDesigner::Rounded(double x) const {
  return RoundTo(x, shape_.format, Rounding::kNearestEven, Overflow::kSaturate);
}

void RequestDesigner::Spell(double logit, float* digits) const {
  double rest = static_cast<float>(logit / sm_scale_);  // So that any order adds them exactly.
  for (int i = 0; i < kDigits; ++i) {
    digits[i] = Rounded(rest);
    rest -= digits[i];
  }
}

double RequestDesigner::SinkOf(int pattern) const {
  return sinks_.empty() ? -INFINITY : sinks_[pattern % sinks_.size()];
}

void RequestDesigner::FillValue(ProbeRequest& request, int64_t key, double size) {
  std::generate_n(Key(request, key), shape_.value_width,
                  [&] { return static_cast<float>(random_.Bell() * size); });
}

ProbeRequest RequestDesigner::Blank(Focus focus, int64_t length) const {
  return {focus, length, std::vector<float>(size_t{kPatterns} * shape_.qk_width),
          std::vector<float>(length * shape_.qk_width)};
}

ProbeRequest RequestDesigner::WithOwnScores(Focus focus, int64_t length) const {
  ProbeRequest request = Blank(focus, length);
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    Query(request, pattern)[shape_.value_width + pattern] = 1;
  }
  return request;
}

void RequestDesigner::SetLogit(ProbeRequest& request, int64_t key, int pattern,
                               double logit) const {
  Key(request, key)[shape_.value_width + pattern] = Rounded(logit / sm_scale_);
}

double RequestDesigner::WeightOf(ProbeRequest& request, int64_t key, int pattern) const {
  return std::exp(Key(request, key)[shape_.value_width + pattern] * sm_scale_);
}

ProbeRequest RequestDesigner::Plain(int64_t length) {
  ProbeRequest request = Blank(Focus::kAny, length);
  for (float& x : request.queries) x = static_cast<float>(random_.Bell());
  for (float& x : request.keys) x = static_cast<float>(random_.Bell());
  return request;
}

ProbeRequest RequestDesigner::CancellingScores(int64_t length) {
  ProbeRequest request = Blank(Focus::kScores, length);
  std::vector<int64_t> order = random_.Permutation(shape_.qk_width - shape_.FirstScored());
  for (int64_t& element : order) element += shape_.FirstScored();
  for (int64_t key = 0; key < length && shape_.FirstScored() > 0; ++key) FillValue(request, key, 1);
  const auto large = [&] { return Rounded(random_.Bell() * Pow2(random_.Pick({4, 7, 10}))); };
  for (size_t i = 0; i + 1 < order.size(); i += 2) {
    for (int pattern = 0; pattern < kPatterns; ++pattern) {
      Query(request, pattern)[order[i]] = Query(request, pattern)[order[i + 1]] = large();
    }
    for (int64_t key = 0; key < length; ++key) {
      Key(request, key)[order[i]] = large();
      Key(request, key)[order[i + 1]] = -Key(request, key)[order[i]];
    }
  }
  return request;
}

ProbeRequest RequestDesigner::Ramps(int64_t length) {
  ProbeRequest request = WithOwnScores(Focus::kStructure, length);
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    // Gentle ramps keep every tile's weight alike. Steep ones set off a lazy rescale.
    const double rise = pattern < 12 ? random_.Uniform(1, 3) : random_.Uniform(6, 16);
    for (int64_t key = 0; key < length; ++key) {
      const double along = static_cast<double>(key) / static_cast<double>(length);
      SetLogit(request, key, pattern,
               rise * (pattern % 2 == 0 ? along - 1 : -along) + 0.02 * random_.Bell());
    }
  }
  for (int64_t key = 0; key < length; ++key) FillValue(request, key, 1);
  return request;
}

ProbeRequest RequestDesigner::Offset(int64_t length) {
  ProbeRequest request = WithOwnScores(Focus::kExponent, length);
  const int shared = shape_.value_width + kPatterns;
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    Query(request, pattern)[shared] = Rounded(random_.Uniform(256, 1024));
  }
  for (int64_t key = 0; key < length; ++key) {
    FillValue(request, key, 1);
    Key(request, key)[shared] = 2048;
    // Whole numbers, so that every matrix unit sums the score exactly.
    for (int pattern = 0; pattern < kPatterns; ++pattern) {
      Key(request, key)[shape_.value_width + pattern] =
          static_cast<float>(random_.Between(-20, 20));
    }
  }
  return request;
}

ProbeRequest RequestDesigner::Weightless(int64_t length) {
  ProbeRequest request = WithOwnScores(Focus::kAny, length);
  const float score = Rounded(-400 / sm_scale_);
  for (int64_t key = 0; key < length; ++key) {
    std::fill_n(Key(request, key) + shape_.value_width, kPatterns, score);
  }
  return request;
}

std::vector<int64_t> RequestDesigner::FewKeys(int64_t length) {
  const int64_t count = std::clamp<int64_t>(length / 48, 3, 64);
  std::vector<int64_t> keys;
  for (int64_t i = 0; i < count; ++i) keys.push_back(i * (length - 1) / (count - 1));
  backward_ = !backward_;
  if (backward_) std::ranges::reverse(keys);
  return keys;
}

ProbeRequest RequestDesigner::WithLogits(Focus focus, int64_t length,
                                         const std::vector<int64_t>& keys, double depth,
                                         bool sorted) {
  ProbeRequest request = Weightless(length);
  request.focus = focus;
  std::vector<double> logits(keys.size());
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    for (double& logit : logits) logit = -depth * random_.Uniform(0.05, 1);
    if (sorted) std::ranges::sort(logits);
    for (size_t i = 0; i < keys.size(); ++i) SetLogit(request, keys[i], pattern, logits[i]);
  }
  return request;
}

ProbeRequest RequestDesigner::Vernier(int64_t length) {
  ProbeRequest request = WithLogits(Focus::kSum, length, random_.Permutation(length), 2, false);
  AddVernier(request, random_.Between(0, length - kReaders), kFp32);
  return request;
}

ProbeRequest RequestDesigner::RoundedVernier(int64_t length) {
  // Only weights of very different sizes are rounded when they are added.
  ProbeRequest request = WithLogits(Focus::kSum, length, random_.Permutation(length), 16, false);
  // With a top score at both ends, weights are rounded against it in either direction.
  for (int pattern = 0; pattern < kPatterns; ++pattern) SetLogit(request, length - 1, pattern, 0);
  AddVernier(request, 0, shape_.format);
  return request;
}

ProbeRequest RequestDesigner::VernierOfParts(int64_t length) {
  const std::vector<int64_t> keys = FewKeys(length);
  ProbeRequest request = WithLogits(Focus::kMerge, length, keys, 1.5, true);
  AddVernier(request, std::min(keys.back(), length - kReaders), kFp32);
  return request;
}

void RequestDesigner::AddVernier(ProbeRequest& request, int64_t first_reader,
                                 const Format& summed_as) {
  std::array<double, kPatterns> sums{};
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    sums[pattern] = std::exp(SinkOf(pattern));
    for (int64_t key = 0; key < request.length; ++key) {
      if (key >= first_reader && key < first_reader + kReaders) SetLogit(request, key, pattern, 0);
      sums[pattern] += RoundTo(WeightOf(request, key, pattern), summed_as, Rounding::kNearestEven,
                               Overflow::kSaturate);
    }
  }
  // A pattern's columns in a sketch make up one whole ladder.
  constexpr int kSteps = kSketchColumns / kPatterns;
  const int half = shape_.value_width / 2;
  for (int column = 0; column < shape_.value_width; ++column) {
    const int step = column % half / kPatterns % kSteps * 2 + column / half;
    const double below = Rounded(random_.Uniform(4, 7.9));
    const double tie = below + shape_.format.HalfUlp(below);
    const double offset = (step - kSteps + random_.Uniform()) * kFp32.UnitRoundoff();
    double rest = static_cast<float>(tie * sums[column % kPatterns] * (1 + offset));
    for (int64_t reader = 0; reader < kReaders; ++reader) {
      const float piece = RoundTo(rest, shape_.format, Rounding::kTowardZero, Overflow::kSaturate);
      Key(request, first_reader + reader)[column] = piece;
      rest -= piece;
    }
  }
}

ProbeRequest RequestDesigner::CancellingParts(int64_t length) {
  std::vector<int64_t> live = FewKeys(length);
  ProbeRequest request = WithLogits(Focus::kMerge, length, live, 2, true);
  for (int column = 0; column < shape_.value_width; ++column) {
    random_.Shuffle(live);
    double sum = 0;
    for (size_t i = 0; i < live.size(); ++i) {
      // The last two each take away what is left, as nearly as their format can.
      const double weight = WeightOf(request, live[i], column % kPatterns);
      const float value = Rounded(i + 2 < live.size() ? 256 * random_.Bell() : -sum / weight);
      Key(request, live[i])[column] = value;
      sum += weight * value;
    }
  }
  return request;
}

ProbeRequest RequestDesigner::CancellingValues(int64_t length) {
  ProbeRequest request = WithOwnScores(Focus::kAccumulation, length);
  // Partners are near, so that most pairs share a tile and their weights are rounded alike.
  constexpr int64_t kRun = 16;
  for (int64_t first = 0; first < length; first += kRun) {
    const std::vector<int64_t> order = random_.Permutation(std::min(kRun, length - first));
    for (size_t i = 0; i + 1 < order.size(); i += 2) {
      float* key = Key(request, first + order[i]);
      for (int column = 0; column < shape_.value_width; ++column) {
        key[column] = Rounded(random_.Bell() * Pow2(random_.Pick({-2, 3, 8})));
      }
      // Half of the rows have equal scores, which takes exp and the rescaling out of play.
      for (int pattern = kPatterns / 2; pattern < kPatterns; ++pattern) {
        SetLogit(request, first + order[i], pattern, random_.Bell());
      }
      float* partner = Key(request, first + order[i + 1]);
      std::copy_n(key, shape_.qk_width, partner);
      std::transform(key, key + shape_.value_width, partner, std::negate());
    }
  }
  return request;
}

ProbeRequest RequestDesigner::Ties(int64_t length) {
  ProbeRequest request = Weightless(length);
  request.focus = length > kMostTied ? Focus::kMerge : Focus::kDivision;
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    // An odd number of the keys are raised by half as many ulps as there are keys.
    const int64_t half = random_.Between(2, kMostTied / 2);
    const int64_t raised = 2 * random_.Between(0, half - 1) + 1;
    const auto key_at = [&](int64_t i) { return i < raised ? i : length - 2 * half + i; };
    for (int64_t i = 0; i < 2 * half; ++i) SetLogit(request, key_at(i), pattern, 0);
    for (int column = pattern; column < shape_.value_width; column += kPatterns) {
      const double low = Rounded(random_.Uniform(1, 1.7));
      const double high = low + 2 * static_cast<double>(half) * shape_.format.HalfUlp(low);
      for (int64_t i = 0; i < 2 * half; ++i) {
        Key(request, key_at(i))[column] = static_cast<float>(i < raised ? high : low);
      }
    }
  }
  return request;
}

ProbeRequest RequestDesigner::WeightTies(int64_t length) {
  ProbeRequest request = WithOwnScores(Focus::kAny, length);
  const int shared = shape_.value_width + kPatterns;
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    std::fill_n(Query(request, pattern) + shared, kDigits, 1.0F);
  }
  for (int64_t key = 1; key < length; key += 2) {
    FillValue(request, key, 1);
    const double below = Rounded(random_.Uniform(0.7, 0.99));
    Spell(std::log(below + shape_.format.HalfUlp(below)), Key(request, key) + shared);
    for (int pattern = 0; pattern < kPatterns; ++pattern) {
      SetLogit(request, key, pattern, random_.Uniform(-3, 3) * kFp32.UnitRoundoff());
    }
  }
  return request;
}

ProbeRequest RequestDesigner::SinkTies(int64_t length) {
  ProbeRequest request = Weightless(length);
  request.focus = Focus::kSinks;
  const int shared = shape_.value_width + kPatterns;
  std::fill_n(Key(request, 0) + shared, kDigits, 1.0F);
  for (int pattern = 0; pattern < kPatterns; ++pattern) {
    const double share = static_cast<double>(2 * random_.Between(16, 63) + 1) / 128;
    SetLogit(request, 0, pattern, 0);
    Spell(SinkOf(pattern) + std::log(share / (1 - share)), Query(request, pattern) + shared);
    std::vector<float> tied;
    for (int value = 1; value < 256; value += 2) {
      const double out = value * share;
      if (std::fabs(Rounded(out) - out) == shape_.format.HalfUlp(out)) {
        tied.push_back(static_cast<float>(value));
      }
    }
    if (tied.empty()) continue;
    for (int column = pattern; column < shape_.value_width; column += kPatterns) {
      Key(request, 0)[column] = random_.Pick(tied);
    }
  }
  return request;
}

ProbeRequest RequestDesigner::Underflow(int64_t length) {
  // One strong key has the value zero, so the output is all the weak keys' doing.
  ProbeRequest request = WithOwnScores(Focus::kEdges, length);
  const int64_t strong = random_.Between(0, length - 1);
  for (int64_t key = 0; key < length; ++key) {
    if (key == strong) continue;
    for (int column = 0; column < shape_.value_width; ++column) {
      Key(request, key)[column] = Rounded(random_.Bell() * Pow2(column % 2 == 0 ? 12 : -6));
    }
    for (int pattern = 0; pattern < kPatterns; ++pattern) {
      SetLogit(request, key, pattern, -(random_.Uniform(116, 120) + pattern) * std::numbers::ln2);
    }
  }
  return request;
}

}  // namespace lastbit
