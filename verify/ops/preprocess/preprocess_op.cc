// The op `mla_preprocess`. Its roundings are fixed, so most values have one right result. One that
// lies within its error of a boundary may land on either side, and both are carried forward.
#include "emulator/case/arrays.h"
#include "emulator/preprocess/preprocess.h"
#include "verify/ops/cache_write/budget.h"
#include "verify/ops/cache_write/trials.h"
#include "verify/ops/projection/budget.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

std::vector<Ball> Linear(const Int8Linear& linear, std::span<const Ball> x, const Format& format) {
  constexpr int kDivision = 4;  // Two ulps, or a reciprocal and a product.
  std::vector<int16_t> lowest;
  std::vector<std::pair<size_t, int>> undecided;  // An input, and how much higher it may be.
  for (const Ball& value : x) {
    const Ball quotient =
        WithRelativeError(value * Ball{1.0 / linear.input_scale}, Gamma(kDivision));
    const Ball scaled = MaybeRounded(quotient + Ball{linear.input_offset}, kFp32);
    const int low = ToInt8(scaled.Low());
    const int high = ToInt8(scaled.High());
    if (high > low) undecided.emplace_back(lowest.size(), high - low);
    lowest.push_back(static_cast<int16_t>(low));
  }
  std::vector<Ball> out;
  for (int64_t i = 0; i < linear.outputs; ++i) {
    const int8_t* row = linear.Row(i);
    int32_t sum = 0;
    for (size_t k = 0; k < lowest.size(); ++k) sum += lowest[k] * row[k];
    Ball exact = {static_cast<double>(sum + linear.bias[i])};
    for (const auto& [k, more] : undecided)
      exact = exact + BallBetween(0, more) * Ball{1.0 * row[k]};
    // The conversion to fp32, and the product with the scale.
    const Ball scaled = WithRelativeError(exact * Ball{linear.scales[i]}, Gamma(2));
    if (scaled.Magnitude() > format.Max())
      Refuse("a product of the inputs overflows {}", format.name);
    out.push_back(Rounded(scaled, format, Overflow::kSaturate));
  }
  return out;
}

CaseResult JudgePreprocess(const Case& source, const Profile& profile, Tier tier,
                           const Execution& execution) {
  RefuseExactTier(tier, "mla_preprocess");
  const PreprocessProblem problem = ResolvePreprocess(source);
  const CacheWrite& write = problem.write;
  const Format& format = write.model_format;
  const HeadMatrices& w_uk = problem.w_uk;
  const auto read = [&](std::string_view name, int64_t width) {
    return ReadFloats(
        Shaped(source, name, {problem.tokens, w_uk.heads, width}, "tokens, heads, width"), name);
  };
  const std::vector<float> q_nope = read("out_q_nope", w_uk.outputs);
  const std::vector<float> q_pe = read("out_q_pe", write.rope.width);

  ElementJudge judge(problem.tokens, w_uk.heads);
  const auto compare = [&](std::string_view name, const std::vector<float>& stored, int64_t row,
                           std::span<const Ball> expected) {
    for (int64_t dim = 0; dim < std::ssize(expected); ++dim) {
      judge.Compare({name, format, "dim"}, row, dim, stored[row * std::ssize(expected) + dim],
                    MaybeRounded(expected[dim], format));
    }
  };
  std::vector<Ball> cache_rows(problem.tokens * write.width);
  ParallelFor(problem.tokens, execution.threads, [&](int64_t token) {
    std::vector<Ball> hidden;
    for (int64_t i = 0; i < problem.down.inputs; ++i) {
      hidden.push_back({problem.hidden[token * problem.down.inputs + i]});
    }
    std::vector<Ball> down = Linear(problem.down, hidden, format);
    std::copy_n(down.begin(), write.width, &cache_rows[token * write.width]);
    const std::span<Ball> query = std::span(down).subspan(write.width);
    Normalize(query, problem.q_gamma, write.epsilon, std::nullopt);
    for (size_t i = 0; i < query.size(); ++i) {
      query[i] = MaybeRounded(query[i] + Ball{problem.q_beta[i]}, kFp32);
    }
    std::vector<Ball> up = Linear(problem.up, query, format);
    for (int head = 0; head < w_uk.heads; ++head) {
      const int64_t row = token * w_uk.heads + head;
      const auto own = std::span(up).subspan(head * (w_uk.inputs + write.rope.width));
      compare("out_q_nope", q_nope, row,
              Projected(own.first(w_uk.inputs), w_uk, head, profile.contract.units));
      const std::span<Ball> rope = own.subspan(w_uk.inputs, write.rope.width);
      Rotate(write.rope, token, rope, std::nullopt);
      compare("out_q_pe", q_pe, row, rope);
    }
  });
  JudgeCache(source, write, std::move(cache_rows), /*eager=*/false, execution.threads, judge);
  return judge.Result();
}

// Its inputs and outputs have a deviation of about 1.
void AddLinear(Draw& draw, const std::string& name, int64_t outputs, int64_t inputs, Case& made) {
  constexpr float kInputScale = 0.023F;  // The largest inputs are clamped.
  constexpr double kWeightDeviation = 74;
  constexpr int64_t kOffset = 3;
  std::vector<uint8_t> weight(outputs * inputs);
  std::vector<int64_t> bias(outputs);
  for (int64_t i = 0; i < outputs * inputs; ++i) {
    weight[i] = static_cast<uint8_t>(draw.random.Bits());
    bias[i / inputs] -= kOffset * static_cast<int8_t>(weight[i]);
  }
  const double scale = kInputScale / kWeightDeviation / std::sqrt(static_cast<double>(inputs));
  made.tensors[name + "_weight"] = TensorOfCodes(DType::kI8, {outputs, inputs}, weight);
  made.tensors[name + "_bias"] = ListOf(bias);
  made.tensors[name + "_scale"] =
      TensorOfValues(kFp32, {outputs}, draw.Values(outputs, scale / 5, scale));
  made.tensors[name + "_input_scale"] = TensorOfValues(kFp32, {1}, std::array{kInputScale});
  made.tensors[name + "_input_offset"] = TensorOfValues(kFp32, {1}, std::array{float{kOffset}});
}

Case Inputs(Draw& draw, CacheKind kind, int64_t hidden, int64_t rank, int64_t tokens = 5,
            int64_t heads = 2) {
  heads = draw.Heads(heads);
  Case made = CacheInputs(draw, kind, tokens);
  made.tensors["hidden"] = draw.Noise({tokens, hidden}, 1);
  made.tensors["q_gamma"] = draw.Noise({rank}, 0.3, 1);
  made.tensors["q_beta"] = draw.Noise({rank}, 0.1);
  made.tensors["w_uk"] = draw.Noise({heads, 128, 512}, 0.044);
  AddLinear(draw, "down", 576 + rank, hidden, made);
  AddLinear(draw, "up", heads * 192, rank, made);
  return made;
}

std::vector<SizedFamily> PreprocessSizes() {
  using enum SuiteSize;
  std::vector<SizedFamily> sizes;
  const auto add = [&](SuiteSize suite, int64_t tokens, int64_t heads) {
    for (const CacheKind kind : {CacheKind::kPlain, CacheKind::kSplit, CacheKind::kNz}) {
      sizes.push_back({suite,
                       {Text("{}-tokens{}-heads{}", Name(kind), tokens, heads),
                        [=](Draw& draw) { return Inputs(draw, kind, 512, 256, tokens, heads); }}});
    }
  };
  add(kQuick, 1, 17);
  add(kQuick, 35, 1);
  add(kFull, 2, 128);
  add(kFull, 64, 5);
  add(kFull, 261, 2);
  return sizes;
}

// A checkpoint stores the scales of the inputs in the model's type, so these fit any.
Case CheckpointInputs(Draw& draw, CacheKind kind) {
  Case made = Inputs(draw, kind, 7168, 1536);
  made.tensors["down_input_scale"] = made.tensors["up_input_scale"] =
      TensorOfValues(kFp32, {1}, std::array{0x1.7ap-6F});
  return made;
}

std::function<Case(Planting&)> Without(std::vector<std::string> tensors) {
  return [tensors = std::move(tensors)](Planting& at) {
    for (const std::string& name : tensors) at.source.tensors.erase(name);
    return at.correct(at.source);
  };
}

}  // namespace

Step PreprocessStep() {
  Step step;
  step.name = "mla_preprocess";
  step.fields =
      JoinFields({TensorFields(FieldRole::kOperand,
                               {"hidden", "q_gamma", "w_uk", "down_weight", "down_scale",
                                "down_input_scale", "up_weight", "up_scale", "up_input_scale"}),
                  TensorFields(FieldRole::kOption, {"q_beta", "down_bias", "down_input_offset",
                                                    "up_bias", "up_input_offset"}),
                  TensorFields(FieldRole::kOutput, {"out_q_nope", "out_q_pe"})});
  SetAxes(step.fields, {"hidden"}, {{FieldAxis::kTokens, FieldAxis::kWidth}});
  step.essential = {{"hidden"}, {"down_weight"}, {"up_weight"}, {"w_uk"}};
  AddCacheNames(step);
  step.describe = [](const Case& source, const Profile&) -> std::vector<Detail> {
    const PreprocessProblem problem = ResolvePreprocess(source);
    return {{"rows",
             Text("{} of {}", Count(problem.tokens, "token"), Count(problem.w_uk.heads, "head"))},
            {"widths", Text("{} hidden, {} compressed query, {} cached", problem.down.inputs,
                            problem.up.inputs, problem.write.width)}};
  };
  step.judge = JudgePreprocess;
  step.emulate = [](const Case& source, const Profile&, const Execution& execution) {
    return Preprocess(source, ResolvePreprocess(source), execution.threads);
  };
  for (const CacheKind kind : {CacheKind::kPlain, CacheKind::kSplit, CacheKind::kNz}) {
    step.families.push_back(
        {std::string(Name(kind)), [kind](Draw& draw) { return Inputs(draw, kind, 512, 256); }});
  }
  step.families.push_back(
      {"deepseek", [](Draw& draw) { return Inputs(draw, CacheKind::kSplit, 7168, 1536); }});
  for (const CacheKind kind : {CacheKind::kSplit, CacheKind::kNz}) {
    step.families.push_back({Text("checkpoint-{}", Name(kind)),
                             [kind](Draw& draw) { return CheckpointInputs(draw, kind); }});
  }
  step.sizes = PreprocessSizes();
  using enum FaultPlace;
  step.faults = {{{"preprocess-plain-for-nz", kLayout,
                   "Always writes the plain layout, although decode reads NZ.", "An NZ cache."},
                  WritePlainLayout},
                 {{"quantizer-offset-dropped", kRecipe, "Quantises without the zero point.",
                   "An offset other than 0."},
                  Without({"down_input_offset", "up_input_offset"})},
                 {{"norm-beta-dropped", kRecipe, "Leaves beta out of the query's norm.",
                   "A beta other than 0."},
                  Without({"q_beta"})}};
  return step;
}

}  // namespace lastbit
