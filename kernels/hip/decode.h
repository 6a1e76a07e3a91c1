// Split-KV MLA decode on CDNA3's matrix unit. The includer supplies the functions of gfx942.h.
//
// A block of four waves takes 32 keys at a time. Both products are transposed, so that lane 16q + i
// always works for row i, and its scores, those of keys 4q to 4q + 3 of every 16, are already laid
// out as an operand of the second product.
#pragma once

#include "mla/indexing.h"
#include "mla/results.h"
#include "mla/softmax.h"

namespace lastbit::kernels::hip {

inline constexpr int kWaveSize = 64;
inline constexpr int kWaves = 4;
inline constexpr int kThreads = kWaves * kWaveSize;
inline constexpr int kTile = 32;
inline constexpr int kStep = 16;
inline constexpr int kTileSteps = kTile / kStep;
// A wave multiplies 16 keys over this share of the dimensions.
inline constexpr int kScoreParts = kWaves / kTileSteps;
inline constexpr int kPartSteps = kKeyWidth / kStep / kScoreParts;
inline constexpr int kWaveColumns = kValueWidth / kWaves;
inline constexpr int kThreadsPerKey = kThreads / kTile;
inline constexpr int kOctetsPerThread = kKeyWidth / 8 / kThreadsPerKey;

// Eight bf16 values, four in each half.
using Octet = Vector<uint64_t, 2>;

struct Shared {
  Octet keys[kTile][kKeyWidth / 8 + 1];  // Zero where there is no key, since 0 * NaN is NaN.
  Vector<float, 4> scores[kScoreParts][kTileSteps][kWaveSize];
  bool present[kTile];
};

struct Bf16 {
  // To nearest even. gfx942 has no instruction for it.
  __device__ static uint32_t Round(float value) {
    const auto bits = __builtin_bit_cast(uint32_t, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  __device__ static uint32_t Pack(float low, float high) { return Round(low) | Round(high) << 16; }
};

struct Bf16Cache {
  using Stored = Octet;
  __device__ static Octet Widen(Octet stored) { return stored; }
};

struct FnuzCache {
  using Stored = Vector<uint32_t, 2>;
  // Four significant bits fit in the upper half of a float, which is a bf16.
  __device__ static Octet Widen(Stored stored) {
    Octet octet{};
    for (int half = 0; half < 2; ++half) {
      float values[4];
      FnuzToFloats(stored.at[half], values);
      for (int i = 0; i < 4; ++i) {
        octet.at[half] |= uint64_t{__builtin_bit_cast(uint32_t, values[i]) >> 16} << 16 * i;
      }
    }
    return octet;
  }
};

// A thread's share of one key, held in registers while the tile before is worked on.
template <class Cache>
class KeyShare {
 public:
  __device__ explicit KeyShare(int thread)
      : key_(thread / kThreadsPerKey), first_(thread % kThreadsPerKey) {}

  __device__ void Load(const Problem& problem, const WorkItem& item, int32_t start) {
    const int32_t position = start + key_;
    const KeyPlace place = PlaceKey(problem, LoadListEntry(problem, item, position), position);
    present_ = place.page >= 0;
    if (!present_) return;
    const auto* source = reinterpret_cast<const typename Cache::Stored*>(
        RowAt(problem.cache, place.page, place.offset));
    for (int i = 0; i < kOctetsPerThread; ++i) stored_[i] = source[first_ + i * kThreadsPerKey];
  }

  __device__ void Publish(Shared& shared) const {
    if (first_ == 0) shared.present[key_] = present_;
    for (int i = 0; i < kOctetsPerThread; ++i) {
      shared.keys[key_][first_ + i * kThreadsPerKey] =
          present_ ? Cache::Widen(stored_[i]) : Octet{};
    }
  }

 private:
  int key_;
  int first_;
  bool present_ = false;
  typename Cache::Stored stored_[kOctetsPerThread];
};

// One thread's part in one item.
class Lane {
 public:
  __device__ Lane(const Problem& problem, const WorkItem& item, int thread)
      : wave_(thread / kWaveSize),
        lane_(thread % kWaveSize),
        row_(lane_ % 16),
        quad_(lane_ / 16),
        visible_end_(VisibleEnd(problem, item, row_)),
        scales_(LoadScales(problem)) {
    if (row_ >= item.rows) return;
    const RowId id = IdentifyRow(problem, item.first_row + row_);
    const auto* query = reinterpret_cast<const uint64_t*>(RowAt(problem.q, id.token, id.head));
    for (int step = 0; step < kPartSteps; ++step) query_[step] = query[Quartet(step)];
  }

  __device__ void Score(Shared& shared) const {
    const Octet* key = shared.keys[wave_ % kTileSteps * kStep + row_];
    Vector<float, 4> scores{};
#pragma unroll
    for (int step = 0; step < kPartSteps; ++step) {
      Mfma(scores.at, key[Quartet(step) / 2].at[quad_ % 2], query_[step]);
    }
    shared.scores[wave_ / kTileSteps][wave_ % kTileSteps][lane_] = scores;
  }

  // Every wave works out all the weights, and multiplies them by its own columns.
  __device__ void Accumulate(const Shared& shared, int32_t start) {
    uint64_t weights[kTileSteps];
    const float rescale = Weigh(shared, start, weights);
    for (auto& four : totals_) {
      for (float& total : four) total *= rescale;
    }
    for (int step = 0; step < kTileSteps; ++step) {
      Octet values[4];
      for (int i = 0; i < 4; ++i) {
        values[i] = shared.keys[Key(step, i)][wave_ * kWaveColumns / 8 + row_];
      }
#pragma unroll
      for (int column = 0; column < 8; ++column) {
        uint64_t operand = 0;
        for (int i = 0; i < 4; ++i) {
          operand |= (values[i].at[column / 4] >> column % 4 * 16 & 0xffff) << 16 * i;
        }
        Mfma(totals_[column], operand, weights[step]);
      }
    }
  }

  __device__ void Store(const Problem& problem, const WorkItem& item) const {
    float sum = softmax_.sum + ShuffleXor(softmax_.sum, 16);
    sum += ShuffleXor(sum, 32);
    StoreSplit<Bf16, 4>(problem, item, row_, Normalise(softmax_.peak, sum), scales_,
                        wave_ * kWaveColumns + 32 * quad_, 8, [&](int octet) {
                          Vector<float, 8> values;
                          for (int i = 0; i < 8; ++i) values.at[i] = totals_[i][octet];
                          return values;
                        });
  }

 private:
  // Which four dimensions this lane supplies to a step of the first product.
  __device__ int Quartet(int step) const {
    return 4 * (wave_ / kTileSteps * kPartSteps + step) + quad_;
  }
  __device__ int Key(int step, int i) const { return step * kStep + 4 * quad_ + i; }

  // Advances the softmax by a tile. Returns the factor for the totals.
  __device__ float Weigh(const Shared& shared, int32_t start, uint64_t (&weights)[kTileSteps]) {
    static_assert(kScoreParts == 2);
    float scores[kTileSteps][4];
    float peak = -INFINITY;
    for (int step = 0; step < kTileSteps; ++step) {
      for (int i = 0; i < 4; ++i) {
        const float score =
            shared.scores[0][step][lane_].at[i] + shared.scores[1][step][lane_].at[i];
        const bool visible = shared.present[Key(step, i)] && start + Key(step, i) < visible_end_;
        scores[step][i] = visible ? score : -INFINITY;
        peak = fmaxf(peak, scores[step][i]);
      }
    }
    peak = fmaxf(peak, ShuffleXor(peak, 16));
    peak = fmaxf(peak, ShuffleXor(peak, 32));
    const float rescale = softmax_.Raise(peak, scales_);
    float sum = 0;
    for (int step = 0; step < kTileSteps; ++step) {
      weights[step] = 0;
      for (int i = 0; i < 4; ++i) {
        const float weight = softmax_.Weight(scores[step][i], scales_);
        sum += weight;
        weights[step] |= uint64_t{Bf16::Round(weight)} << 16 * i;
      }
    }
    softmax_.Add(rescale, sum);
    return rescale;
  }

  int wave_;
  int lane_;
  int row_;
  int quad_;
  int32_t visible_end_;
  Scales scales_;
  RunningSoftmax softmax_;
  uint64_t query_[kPartSteps] = {};
  float totals_[8][4] = {};  // [i][j] is column 32q + 8j + i of the wave's.
};

template <class Cache>
__device__ inline void DecodeBlock(const Problem& problem, int block, int thread, Shared& shared) {
  for (WorkItem item = problem.items[block]; item.rows > 0; item = NextItem(problem, item)) {
    Lane lane(problem, item, thread);
    KeyShare<Cache> share(thread);
    share.Load(problem, item, item.begin);
    for (int32_t start = item.begin; start < item.end; start += kTile) {
      share.Publish(shared);
      SyncBlock();
      share.Load(problem, item, start + kTile);
      lane.Score(shared);
      SyncBlock();
      lane.Accumulate(shared, start);
      SyncBlock();
    }
    lane.Store(problem, item);
  }
}

}  // namespace lastbit::kernels::hip
