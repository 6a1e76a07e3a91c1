#include "verify/ops/attention/traits/error_study.h"

#include <cmath>

#include "emulator/attention/formed_queries.h"
#include "numerics/convert.h"
#include "verify/ops/attention/cuda/cuda_judge.h"

namespace lastbit {
namespace {

double Quantile(std::vector<float>& values, double share) {
  const auto place =
      values.begin() + static_cast<ptrdiff_t>(share * static_cast<double>(values.size() - 1));
  std::ranges::nth_element(values, place);
  return *place;
}

// `outputs_of(i)` stands for the outputs of tile i.
template <typename Outputs>
ErrorFigures FiguresOf(const SampledCall& sample, const Outputs& outputs_of) {
  const Format& format = sample.Stored().out_format;
  ErrorFigures figures;
  std::vector<float> ulps;
  int rows = 0;
  for (size_t index = 0; index < sample.Tiles().size(); ++index) {
    const TileErrors& tile = sample.Tiles()[index];
    const Array<double>& outputs = outputs_of(index);
    for (const int lane : tile.Lanes()) {
      double errors = 0;
      double along = 0;
      double references = 0;
      for (size_t i = lane; i < outputs.size(); i += kTileRows) {
        const double reference = tile.Reference()[i];
        const double error = outputs[i] - reference;
        errors += error * error;
        along += error * reference;
        references += reference * reference;
        if (reference == 0) continue;
        ulps.push_back(static_cast<float>(std::fabs(error) / (2 * format.HalfUlp(reference))));
      }
      figures.rms += errors / references;
      figures.gain += along / references;
      ++rows;
    }
  }
  if (rows == 0) return figures;
  return {std::sqrt(figures.rms / rows), figures.gain / rows, Quantile(ulps, 0.5),
          Quantile(ulps, 0.99)};
}

Rounding ModeOf(PromisedRounding rounding) {
  return rounding == PromisedRounding::kTruncate ? Rounding::kTowardZero : Rounding::kNearestEven;
}

Array<double> RoundedAsPromised(const TileErrors& tile, const Format& weight_format,
                                const Contract& contract) {
  PerLane<double> factors = {};
  for (const int lane : tile.Lanes()) {
    factors[lane] =
        contract.weight_scale * std::exp2(-contract.max_headroom) / tile.TopWeight(lane);
  }
  Array<double> weights = tile.Weights();
  std::vector<float> rounded(weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    rounded[i] = static_cast<float>(weights[i] * factors[i % kTileRows]);
  }
  RoundArray(rounded, weight_format, ModeOf(contract.weight_rounding), Overflow::kSaturate);
  for (size_t i = 0; i < weights.size(); ++i) {
    if (factors[i % kTileRows] > 0) weights[i] = rounded[i] / factors[i % kTileRows];
  }
  Array<double> outputs = tile.SumValues(weights);
  rounded.assign(outputs.begin(), outputs.end());
  RoundArray(rounded, tile.Problem().out_format, ModeOf(contract.output_rounding),
             Overflow::kSaturate);
  std::ranges::copy(rounded, outputs.begin());
  return outputs;
}

}  // namespace

ErrorFigures MeasuredFigures(const SampledCall& sample) {
  return FiguresOf(
      sample, [&](size_t i) -> auto& { return sample.Tiles()[i].Output(); });
}

ErrorFigures PredictedFigures(const SampledCall& sample, const SampledCall& model,
                              const Contract& contract) {
  const Format weights = PromisedWeightFormat(contract, sample.Stored());
  return FiguresOf(
      sample, [&](size_t i) { return RoundedAsPromised(model.Tiles()[i], weights, contract); });
}

ErrorFigures ShiftFigures(const SampledCall& sample, const SampledCall& model) {
  return FiguresOf(
      sample, [&](size_t i) -> auto& { return model.Tiles()[i].Reference(); });
}

std::optional<ErrorStudy> StudyErrors(const Case& call, const Contract& contract,
                                      std::optional<Dequantization> form) {
  const std::shared_ptr<const CallTiles> tiles = SpreadTiles(call, contract);
  const AttentionProblem& problem = tiles->problem;
  if (!form) form = DequantizationsToTry(contract, problem).front();
  if (const Gpu* gpu = GpuHolding(problem, tiles->outputs)) {
    std::optional<AttentionProblem> model;
    if (contract.query != QueryForm()) model = WithFormedQueries(problem, contract.query);
    return StudyOnGpu(*gpu, problem, model ? &*model : nullptr, tiles->tiles, tiles->outputs,
                      contract, *form);
  }
  const SampledCall sample(tiles, {}, *form);
  ErrorStudy study;
  for (const TileErrors& tile : sample.Tiles()) study.rows += std::ssize(tile.Lanes());
  if (study.rows == 0) return std::nullopt;
  study.measured = MeasuredFigures(sample);
  study.predicted = contract.query == QueryForm()
                        ? PredictedFigures(sample, sample, contract)
                        : PredictedFigures(sample, sample.With(contract.query), contract);
  return study;
}

}  // namespace lastbit
