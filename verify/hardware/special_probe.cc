#include "verify/hardware/special_probe.h"

#include <bit>
#include <cfloat>
#include <cmath>

#include "numerics/special_functions.h"
#include "support/random.h"

namespace lastbit {
namespace {

std::vector<float> HardInputs(int64_t count, Random random) {
  std::vector<float> inputs;
  for (const float edge : {0.0F, FLT_TRUE_MIN, FLT_MIN, 0.5F, 1.0F, 2.0F, 126.0F, 127.0F, 128.0F,
                           149.0F, 0x1p126F, FLT_MAX, INFINITY, NAN}) {
    for (const float x : {std::nextafter(edge, 0.0F), edge, std::nextafter(edge, INFINITY)}) {
      inputs.insert(inputs.end(), {x, -x});
    }
  }
  constexpr size_t kBlock = kSpecialThreads * LaneRegisters{}.c.size();
  while (std::ssize(inputs) < count || inputs.size() % kBlock != 0) {
    inputs.push_back(random.Pick({std::bit_cast<float>(static_cast<uint32_t>(random.Bits())),
                                  static_cast<float>(random.Uniform(0.5, 2)),
                                  static_cast<float>(random.Uniform(-1, 1)),
                                  static_cast<float>(random.Uniform(-150, 130))}));
  }
  return inputs;
}

double Flushed(double x) { return std::fabs(x) < FLT_MIN ? std::copysign(0.0, x) : x; }

// All but tanh take a subnormal as zero, and return none.
double Exact(SpecialFunction function, float input) {
  if (function == SpecialFunction::kTanh) return std::tanh(double{input});
  const double x = Flushed(input);
  if (function == SpecialFunction::kExp2) return Flushed(std::exp2(x));
  return Flushed(function == SpecialFunction::kLog2 ? std::log2(x) : 1 / x);
}

float Nvidia(SpecialFunction function, float x) {
  if (function == SpecialFunction::kExp2) return Ex2Ftz(x);
  if (function == SpecialFunction::kTanh) return TanhApprox(x);
  return function == SpecialFunction::kLog2 ? Lg2Ftz(x) : RcpFtz(x);
}

}  // namespace

Finding ProbeSpecial(ProbeDevice& device, const SpecialInstruction& instruction, int64_t results,
                     uint64_t seed) {
  const std::vector<float> inputs = HardInputs(results, Random(seed, instruction.name));
  std::vector<LaneRegisters> lanes(inputs.size() / 4);
  for (size_t i = 0; i < inputs.size(); ++i) {
    lanes[i / 4].c[i % 4] = std::bit_cast<uint32_t>(inputs[i]);
  }
  device.Run(instruction, lanes);
  std::vector<float> outputs(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    outputs[i] = std::bit_cast<float>(lanes[i / 4].c[i % 4]);
  }

  Finding finding{instruction.name, std::ssize(inputs), {}, {}};
  const auto compare = [&](std::string name, double ulps, const auto& model) {
    ModelMatch match{std::move(name), 0, {}};
    for (size_t i = 0; i < inputs.size(); ++i) {
      const double expected = model(instruction.function, inputs[i]);
      const bool near = std::isfinite(expected) &&
                        std::fabs(outputs[i] - expected) < 2 * ulps * kFp32.HalfUlp(expected);
      match.Count(near || SameResult(static_cast<float>(expected), outputs[i]), [&] {
        return Text("at {:a} the GPU gives {:a}, the model {:a}", inputs[i], outputs[i], expected);
      });
    }
    finding.models.push_back(std::move(match));
  };
  compare("nvidia", 0, Nvidia);
  compare("correctly-rounded", 0, Exact);
  if (const double ulps = instruction.documented_ulps; ulps > 0) {
    compare(Text("within-{}-ulp", ulps), ulps, Exact);
  }
  RankModels(finding);
  finding.vectors.tensors = {{"x", TensorOfValues(kFp32, {finding.results}, inputs)},
                             {"y", TensorOfValues(kFp32, {finding.results}, outputs)}};
  return finding;
}

}  // namespace lastbit
