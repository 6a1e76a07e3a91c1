// The values of a tile's keys along directions.
#pragma once

#include "verify/ops/attention/budget/formulas/projection.h"
#include "verify/ops/attention/budget/tile_budget.h"

namespace lastbit {

// kCount directions w in each lane, laid out [direction * kTileRows + lane].
template <int kCount>
class Projector {
 public:
  static constexpr int kLanes = kCount * kTileRows;

  // `component(direction, lane, channel)` is rounded to fp32.
  template <typename Components>
  Projector(const TileBudget& budget, const Components& component)
      : width_(budget.Sums().width),
        components_(static_cast<size_t>(width_) * kLanes),
        values_(budget.Oracle().ValueReader(OperandReader::Cut::kHalves)) {
    for (int i = 0; i < kLanes; ++i) {
      const int lane = i % kTileRows;
      if (lane >= budget.Sums().size) continue;
      for (int channel = 0; channel < width_; ++channel) {
        components_[static_cast<size_t>(channel) * kLanes + i] =
            static_cast<float>(component(i / kTileRows, lane, channel));
      }
      reference_[i] =
          CentresOf(budget.Row(lane), [&](int channel) { return Component(i, channel); });
      for (const int half : {0, 1})
        centres_[half][i] = static_cast<float>(reference_[i].halves[half]);
    }
  }

  float Component(int i, int channel) const {
    return components_[static_cast<size_t>(channel) * kLanes + i];
  }
  double ReferenceSize(int i) const { return reference_[i].Size(); }

  // Projects one block of keys. If `squares` is given, each key's sum of (w v)^2 over the channels
  // is added to it, laid out [key][kLanes].
  void Project(int64_t first, int count, float* squares = nullptr) {
    for (auto& half : projected_) std::fill_n(half, count * kLanes, 0.0F);
    values_.Read(first, count, [&](const Panel& panel, Decoding& next) {
      const LaneProduct shape = {kLanes, panel.elements, panel.keys, panel.stride, 1};
      const float* components = &components_[static_cast<size_t>(panel.offset) * kLanes];
      const size_t start = static_cast<size_t>(panel.first_key) * kLanes;
      MultiplyAdd(shape, components, panel.values, &projected_[HalfOf(panel.offset, width_)][start],
                  next);
      if (squares != nullptr) AddSquares(shape, components, panel.values, squares + start);
    });
  }

  Projected At(int key, int i) const {
    return {projected_[0][key * kLanes + i], projected_[1][key * kLanes + i], centres_[0][i],
            centres_[1][i]};
  }

  // Makes the squares of components and values fit fp32 each, by a power of two that is about the
  // largest value.
  void SetValueUnit(double unit) { value_unit_ = static_cast<float>(unit); }

 private:
  void AddSquares(const LaneProduct& shape, const float* components, float* values,
                  float* squares) const {
    alignas(64) float left[kWidePanel * kLanes];
    Vectorized([&, unit = value_unit_, inverse = 1 / value_unit_] {
      for (int i = 0; i < shape.depth * kLanes; ++i)
        left[i] = components[i] * unit * (components[i] * unit);
      for (int i = 0; i < shape.columns * kWidePanel; ++i)
        values[i] = values[i] * inverse * (values[i] * inverse);
    });
    MultiplyAdd(shape, left, values, squares);
  }

  int width_;
  Array<float> components_;  // [channel][kLanes]
  OperandReader values_;
  float value_unit_ = 1;
  Centres reference_[kLanes];
  float centres_[2][kLanes] = {};
  alignas(64) float projected_[2][kBlockKeys * kLanes] = {};
};

}  // namespace lastbit
