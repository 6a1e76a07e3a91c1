// The op `projection`.
#include "emulator/case/arrays.h"
#include "verify/engine/element_judge.h"
#include "verify/engine/step.h"
#include "verify/ops/projection/budget.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

CaseResult JudgeProjection(const Case& source, const Profile& profile, Tier tier,
                           const Execution& execution, Expectations* kept) {
  RefuseExactTier(tier, "projection");
  const ProjectionProblem problem = ResolveProjection(source);
  const HeadMatrices& weight = problem.weight;
  const std::vector<float> out =
      ReadFloats(Shaped(source, "out", {problem.tokens, weight.heads, weight.outputs},
                        "tokens, heads, outputs"),
                 "out");
  ElementJudge judge(problem.tokens, weight.heads, kept);
  ParallelFor(problem.tokens * weight.heads, execution.threads, [&](int64_t row) {
    std::vector<Ball> x;
    for (int k = 0; k < weight.inputs; ++k) x.push_back({problem.x[row * weight.inputs + k]});
    const std::vector<Ball> sums = Projected(x, weight, row % weight.heads, profile.contract.units);
    for (int dim = 0; dim < weight.outputs; ++dim) {
      judge.Compare({"out", problem.out_format, "dim"}, row, dim, out[row * weight.outputs + dim],
                    MaybeRounded(sums[dim], problem.out_format));
    }
  });
  return judge.Result();
}

Case WithProduct(Case source, const ProjectionProblem& problem, int threads) {
  StoreFloats(source, "out", problem.out_format,
              {problem.tokens, problem.weight.heads, problem.weight.outputs},
              Project(problem.x, problem.weight, problem.out_format, threads));
  return source;
}

Case Operands(Draw& draw, int64_t tokens, int64_t inputs, int64_t outputs, double mean,
              int64_t heads = 3) {
  heads = draw.Heads(heads);
  Case made;
  made.tensors = {{"x", draw.Noise({tokens, heads, inputs}, 1, mean)},
                  {"weight", draw.Noise({heads, inputs, outputs}, 0.05, 0.05 * mean)}};
  return made;
}

std::vector<SizedFamily> ProjectionSizes() {
  using enum SuiteSize;
  std::vector<SizedFamily> sizes;
  const auto add = [&](SuiteSize suite, int64_t tokens, int64_t heads) {
    for (const auto& [name, inputs] : {std::pair("w_uk", 128), {"w_uv", 512}}) {
      sizes.push_back({suite,
                       {Text("{}-tokens{}-heads{}", name, tokens, heads),
                        [tokens, heads, width = inputs](Draw& draw) {
                          return Operands(draw, tokens, width, 640 - width, 0, heads);
                        }}});
    }
  };
  add(kQuick, 2, 17);
  add(kQuick, 32, 2);
  add(kQuick, 131, 1);
  add(kFull, 1, 128);
  add(kFull, 65, 16);
  add(kFull, 256, 2);
  add(kFull, 1025, 1);
  return sizes;
}

Case ReadTransposed(Planting& at) {
  ProjectionProblem problem = ResolveProjection(at.source);
  HeadMatrices& weight = problem.weight;
  const Tensor stored =
      TensorOfValues(kFp32, {weight.heads, weight.outputs, weight.inputs}, weight.values);
  weight.values = ReadFloats(Transposed(stored, 1, 2), "weight");
  return WithProduct(at.source, problem, at.execution.threads);
}

Case Truncated(Planting& at) {
  const ProjectionProblem problem = ResolveProjection(at.source);
  std::vector<float> out = Project(problem.x, problem.weight, kFp32, at.execution.threads);
  for (float& value : out) {
    value = RoundTo(value, problem.out_format, Rounding::kTowardZero, Overflow::kNonFinite);
  }
  StoreFloats(at.source, "out", problem.out_format,
              {problem.tokens, problem.weight.heads, problem.weight.outputs}, out);
  return at.source;
}

}  // namespace

Step ProjectionStep() {
  Step step;
  step.name = "projection";
  step.fields = JoinFields({TensorFields(FieldRole::kOperand, {"x", "weight"}),
                            TensorFields(FieldRole::kRefused, {"bias"}),
                            TensorFields(FieldRole::kOutput, {"out"})});
  using enum FieldAxis;
  SetAxes(step.fields, {"x"}, {{kTokens, kHeads, kWidth}});
  SetAxes(step.fields, {"weight"}, {{kHeads}});
  step.essential = {{"x"}, {"weight"}};
  step.describe = [](const Case& source, const Profile&) -> std::vector<Detail> {
    const ProjectionProblem problem = ResolveProjection(source);
    const HeadMatrices& weight = problem.weight;
    return {{"rows", Text("{} of {}", Count(problem.tokens, "token"), Count(weight.heads, "head"))},
            {"matrix", Text("{} by {} {}", weight.inputs, weight.outputs, weight.format.name)}};
  };
  step.emulate = [](const Case& source, const Profile&, const Execution& execution) {
    return WithProduct(source, ResolveProjection(source), execution.threads);
  };
  JudgeAndExpectWith(JudgeProjection, step);
  step.families = {{"w_uk", [](Draw& draw) { return Operands(draw, 5, 128, 512, 0); }},
                   {"w_uv", [](Draw& draw) { return Operands(draw, 17, 512, 128, 0); }},
                   {"one-sign", [](Draw& draw) { return Operands(draw, 1, 512, 128, 4); }}};
  step.sizes = ProjectionSizes();
  step.faults = {
      {{"projection-transposed", FaultPlace::kLayout,
        "Reads each head's matrix as outputs by inputs.", "Any matrix that is not symmetric."},
       ReadTransposed},
      {{"projection-truncated", FaultPlace::kResults,
        "Truncates the result instead of rounding it.", "Any inputs."},
       Truncated}};
  return step;
}

}  // namespace lastbit
