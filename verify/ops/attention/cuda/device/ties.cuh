// The tie classes of one row's weights. Each of a block's three warps sums by one classing.
#pragma once

#include "verify/ops/attention/cuda/device/rows.cuh"

namespace lastbit::cuda {

// A lane takes this many neighbouring keys at once, and a warp four blocks.
inline constexpr int kLaneKeys = 8;
inline constexpr int kBlockLanes = kBlockKeys / kLaneKeys;
using LaneKeys = Pack<float, kLaneKeys>;

// What a warp divides the weights by, as it walks along the row.
class Divisors {
 public:
  // By the best weight of the last significant block.
  void ByBlock(LaneKeys& weights) {
    uint32_t own = 0;
    LASTBIT_UNROLL
    for (const float weight : weights.at) own = Larger(BitsOf(weight), own);
    LASTBIT_UNROLL
    for (int distance = 1; distance < kBlockLanes; distance *= 2)
      own = Larger(Shuffle(own, Lane() ^ distance), own);
    float divisor = 1;
    LASTBIT_UNROLL
    for (int first = 0; first < kWarp; first += kBlockLanes) {
      if (Lane() >= first) divisor = before_;
      const float of_block = FloatOf(Shuffle(own, first));
      best_ = Larger(of_block, best_);
      if (of_block > static_cast<float>(kInsignificant) * best_) before_ = of_block;
    }
    const float inverse = RoughInverse(divisor);
    LASTBIT_UNROLL
    for (float& weight : weights.at) weight *= inverse;
  }

  // By the last weight that is not negligible.
  void ByKey(LaneKeys& weights) {
    float last = 0;
    LASTBIT_UNROLL
    for (const float weight : weights.at) last = weight > 0 ? weight : last;
    const uint32_t counted = Ballot(last > 0);
    const uint32_t earlier = counted & ((1U << Lane()) - 1);
    const float previous = Shuffle(last, 31 - std::countl_zero(earlier | 1));
    float divisor = earlier != 0 ? previous : before_;
    if (counted != 0) before_ = Shuffle(last, 31 - std::countl_zero(counted));
    LASTBIT_UNROLL
    for (float& weight : weights.at) {
      const float quotient = weight * RoughInverse(divisor);
      divisor = weight > 0 ? weight : divisor;
      weight = quotient;
    }
  }

 private:
  float before_ = 1;
  float best_ = 0;
};

// Sums of weights by class, as whole numbers of quanta. Those can be added in any order, which is
// several times as fast as ClassSums. Each weight is rounded up, so a sum is too large by under
// 2^-8 of it, and a quantum for each light weight.
class alignas(16) CountedSums {
 public:
  static constexpr float kQuantum = 0x1p-31F;
  static constexpr float kLight = 0x1p8F * kQuantum;

  void Clear(int classes) {
    for (int i = 4 * Lane(); i < classes; i += 4 * kWarp) Store(sums_ + i, Pack<uint32_t, 4>{});
    SyncWarp();
  }
  void Add(int tie_class, float weight) {
    // Zeros would all wait their turn for one class.
    AtomicAdd(&sums_[weight > 0 ? tie_class : Lane()], CeilToUnsigned(weight * (1 / kQuantum)));
  }

  static float Largest(const CountedSums* tables, const int (&classes)[kClassings]) {
    uint32_t largest = 0;
    LASTBIT_UNROLL
    for (int i = 0; i < kClassings; ++i) largest = Larger(tables[i].sums_[classes[i]], largest);
    return static_cast<float>(largest) * kQuantum;
  }

  // The lane's share of the sum of their squares.
  float Squares(int classes) const {
    SyncWarp();
    uint64_t squares = 0;
    for (int i = 4 * Lane(); i < classes; i += 4 * kWarp) {
      const auto four = *reinterpret_cast<const Pack<uint32_t, 4>*>(sums_ + i);
      for (const uint32_t sum : four.at) squares += uint64_t{sum} * sum;
    }
    return static_cast<float>(squares) * (kQuantum * kQuantum);
  }

  // Whether sums of at least `least` are within 2^-7, with this many light weights in the row.
  static bool AreClose(float least, uint32_t light) {
    return least >= static_cast<float>(light) * kLight;
  }

 private:
  uint32_t sums_[kMostTieClasses];
};

class RowTies {
 public:
  // Wave::tied holds the row's exponentials, which add up to `sum`.
  RowTies(const Wave& wave, const RowSlot& slot, double sum)
      : wave_(wave),
        first_(slot.FirstPair()),
        length_(Uniform(slot.Tile().padded)),
        count_(ClassCount(slot.Tile().length, wave.precision.weights)),
        inverse_sum_(sum == 0 ? 0 : 1 / static_cast<float>(sum)) {}

  // Replaces each by the key's factor in Q, and finds the weights' spread. Returns whether `Sums`
  // were close enough for that.
  template <typename Sums>
  bool Weigh(float& spread) const {
    static_assert(sizeof(Sums) <= sizeof(ClassSums));
    auto* tables = reinterpret_cast<Sums*>(room_.sums);
    const int classing = Uniform(WarpInBlock());
    if (classing == 0) SumByClass<0>(tables[0]);
    if (classing == 1) SumByClass<1>(tables[1]);
    if (classing == 2) SumByClass<2>(tables[2]);
    const float squares = WarpSum(tables[classing].Squares(count_));
    if (Lane() == 0) room_.squares[classing] = squares;
    SyncBlock();
    const float least = WriteFactors(tables);
    spread = std::sqrt(Larger(Larger(room_.squares[0], room_.squares[1]), room_.squares[2]));
    return !AnyInBlock(!Sums::AreClose(least, room_.light));
  }

  // Puts the exponentials back, for another try.
  void Restore() const {
    for (int position = ThreadIndex(); position < length_; position += kRowThreads)
      wave_.tied[first_ + position] = static_cast<float>(wave_.exponentials[first_ + position]);
    SyncBlock();
  }

 private:
  struct Room {
    ClassSums sums[kClassings];
    float squares[kClassings];
    uint32_t light;
  };

  float Weight(float exponential) const {
    const float weight = exponential * inverse_sum_;
    return weight >= static_cast<float>(kNegligibleWeight) ? weight : 0;
  }
  int ClassOf(float value) const { return TieClass(value, wave_.precision.weights) & (count_ - 1); }

  template <int kClassing, typename Sums>
  void SumByClass(Sums& sums) const {
    const auto read = [&](int position) {
      return position < length_ ? Load<LaneKeys>(wave_.tied + first_ + position) : LaneKeys{};
    };
    LaneKeys next = read(kLaneKeys * Lane());
    sums.Clear(count_);
    Divisors divisors;
    float light = 0;
    for (int first = 0; first < length_; first += kLaneKeys * kWarp) {
      const int position = first + kLaneKeys * Lane();
      LaneKeys weights;
      LASTBIT_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) weights.at[i] = Weight(next.at[i]);
      next = read(position + kLaneKeys * kWarp);
      LaneKeys quotients = weights;
      if (kClassing == 1) divisors.ByBlock(quotients);
      if (kClassing == 2) divisors.ByKey(quotients);
      Pack<uint32_t, kLaneKeys / 2> classes = {};
      LASTBIT_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        const int own = ClassOf(quotients.at[i]);
        classes.at[i / 2] |= own << i % 2 * 16;
        sums.Add(own, weights.at[i]);
        if (kClassing == 0)
          light += weights.at[i] > 0 && weights.at[i] < CountedSums::kLight ? 1 : 0;
      }
      if (kClassing > 0 && position < length_)
        Store(wave_.classes[Larger(kClassing - 1, 0)] + first_ + position, classes);
    }
    if (kClassing > 0) return;
    light = WarpSum(light);
    if (Lane() == 0) room_.light = static_cast<uint32_t>(light);
  }

  // Returns the least sum that the thread has used.
  template <typename Sums>
  float WriteFactors(const Sums* tables) const {
    float least = INFINITY;
    for (int position = kLaneKeys * ThreadIndex(); position < length_;
         position += kLaneKeys * kRowThreads) {
      const int64_t pair = first_ + position;
      auto keys = Load<LaneKeys>(wave_.tied + pair);
      const auto by_block = Load<Pack<uint32_t, kLaneKeys / 2>>(wave_.classes[0] + pair);
      const auto by_key = Load<Pack<uint32_t, kLaneKeys / 2>>(wave_.classes[1] + pair);
      LASTBIT_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        const auto own = [&](const auto& classes) {
          return static_cast<int>(classes.at[i / 2] >> i % 2 * 16 & 0xFFFF);
        };
        // A negligible weight gives a negligible product.
        const float weight = keys.at[i] * inverse_sum_;
        const float heaviest = Sums::Largest(tables, {ClassOf(weight), own(by_block), own(by_key)});
        const float product = weight * heaviest;
        const bool counts = product >= static_cast<float>(kNegligibleWeight);
        keys.at[i] = counts ? Tf32Above(product) : 0;
        least = counts ? std::fmin(heaviest, least) : least;
      }
      Store(wave_.tied + pair, keys);
    }
    return least;
  }

  const Wave& wave_;
  int64_t first_;
  int length_;
  int count_;
  float inverse_sum_;
  Room& room_ = Shared<Room>();
};

}  // namespace lastbit::cuda
