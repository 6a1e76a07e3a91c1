#include "emulator/preprocess/preprocess.h"

#include <cmath>

#include "emulator/case/arrays.h"
#include "numerics/convert.h"

namespace lastbit {
namespace {

// Then no sum of products can pass 2^30.
constexpr int64_t kMostInputs = 1 << 16;

// vllm-ascend keeps a weight [outputs, inputs] as [1, inputs / 32, outputs, 32].
Case WithPlainWeight(const Case& source, const std::string& name) {
  constexpr int64_t kNzColumns = 32;
  Case plain = {source.name, {}, {{name, source.Require(name)}}};
  Tensor& weight = plain.tensors.at(name);
  if (weight.Rank() == 4 && weight.shape[0] == 1 && weight.shape[3] == kNzColumns) {
    weight = Reshaped(Transposed(weight, 1, 2), {weight.shape[2], weight.shape[1] * kNzColumns});
  }
  return plain;
}

Int8Linear ResolveLinear(const Case& source, const std::string& name, const Shape& shape) {
  Int8Linear linear;
  const std::string weight = name + "_weight";
  linear.weight =
      Contiguous(Shaped(WithPlainWeight(source, weight), weight, shape, "outputs, inputs"));
  linear.outputs = linear.weight.shape[0];
  linear.inputs = linear.weight.shape[1];
  if (linear.weight.dtype != DType::kI8 || linear.inputs < 1 || linear.inputs > kMostInputs) {
    Refuse("tensor '{}_weight' must be I8, with 1 to {} inputs", name, kMostInputs);
  }
  const auto floats = [&](const std::string& suffix, int64_t size) {
    Tensor tensor = Shaped(source, name + suffix, {size}, size == 1 ? "1" : "outputs");
    if (tensor.dtype != DType::kI8) return FiniteFloats(tensor, name + suffix);
    tensor = Contiguous(tensor);
    const auto* first = reinterpret_cast<const int8_t*>(tensor.data);
    return std::vector<float>(first, first + size);
  };
  linear.scales = floats("_scale", linear.outputs);
  linear.input_scale = floats("_input_scale", 1)[0];
  if (linear.input_scale <= 0) Refuse("tensor '{}_input_scale' must be positive", name);
  if (source.Find(name + "_input_offset") != nullptr) {
    linear.input_offset = floats("_input_offset", 1)[0];
  }
  linear.bias = source.Find(name + "_bias") != nullptr
                    ? ShapedIntegers(source, name + "_bias", {linear.outputs}, "outputs")
                    : std::vector<int64_t>(linear.outputs);
  for (const int64_t bias : linear.bias) {
    if (bias > -(1 << 30) && bias < 1 << 30) continue;
    Refuse("tensor '{}_bias' holds {}, which could overflow int32", name, bias);
  }
  return linear;
}

std::vector<float> Apply(const Int8Linear& linear, std::span<const float> x, const Format& format) {
  std::vector<int16_t> codes;
  const float reciprocal = 1 / linear.input_scale;
  for (const float value : x) {
    codes.push_back(static_cast<int16_t>(ToInt8(value * reciprocal + linear.input_offset)));
  }
  std::vector<float> out(linear.outputs);
  for (int64_t i = 0; i < linear.outputs; ++i) {
    const int8_t* row = linear.Row(i);
    int32_t sum = 0;
    for (size_t k = 0; k < codes.size(); ++k) sum += codes[k] * row[k];
    out[i] = static_cast<float>(sum + linear.bias[i]) * linear.scales[i];
  }
  RoundArray(out, format, Overflow::kNonFinite);
  return out;
}

}  // namespace

int ToInt8(double scaled) {
  if (std::isnan(scaled)) return 0;
  const float half = RoundTo(scaled, kFp16, Rounding::kNearestEven, Overflow::kSaturate);
  const float clamped = std::clamp(half, -128.0F, 127.0F);
  return static_cast<int>(clamped - std::remainder(clamped, 1.0F));
}

PreprocessProblem ResolvePreprocess(const Case& source) {
  PreprocessProblem problem;
  const Tensor hidden = Shaped(source, "hidden", {kAny, kAny}, "tokens, width");
  problem.tokens = hidden.shape[0];
  problem.hidden = FiniteFloats(hidden, "hidden");
  problem.down = ResolveLinear(source, "down", {kAny, hidden.shape[1]});
  problem.q_gamma = FiniteFloats(Shaped(source, "q_gamma", {kAny}, "query rank"), "q_gamma");
  const int64_t rank = std::ssize(problem.q_gamma);
  problem.q_beta = source.Find("q_beta") != nullptr
                       ? FiniteFloats(Shaped(source, "q_beta", {rank}, "query rank"), "q_beta")
                       : std::vector<float>(rank);
  source.Require("gamma");
  source.Require("cos");
  problem.write = ResolveCacheWrite(source, problem.tokens, problem.down.outputs - rank,
                                    WideFormat(hidden, "hidden"));
  // Every token's query is rotated, with or without a slot.
  for (const char* table : {"cos", "sin"}) FiniteFloats(source.Require(table), table);
  problem.w_uk = ResolveMatrices(source, "w_uk", {kAny, kAny, std::ssize(problem.write.gamma)});
  if (problem.w_uk.format != problem.write.model_format) {
    Refuse("'hidden' and 'w_uk' must have the same dtype");
  }
  const int64_t head_width = problem.w_uk.inputs + problem.write.rope.width;
  problem.up = ResolveLinear(source, "up", {problem.w_uk.heads * head_width, rank});
  return problem;
}

Case Preprocess(Case source, const PreprocessProblem& problem, int threads) {
  const CacheWrite& write = problem.write;
  const int64_t heads = problem.w_uk.heads;
  const int64_t nope_width = problem.w_uk.inputs;
  const int64_t rope_width = write.rope.width;
  CacheWriteProblem cache = {write, std::vector<float>(problem.tokens * write.width)};
  std::vector<float> nope(problem.tokens * heads * nope_width);
  std::vector<float> rope(problem.tokens * heads * rope_width);
  ParallelFor(problem.tokens, threads, [&](int64_t token) {
    std::vector<float> down =
        Apply(problem.down,
              std::span(problem.hidden).subspan(token * problem.down.inputs, problem.down.inputs),
              write.model_format);
    std::copy_n(down.begin(), write.width, &cache.rows[token * write.width]);
    const std::span<float> query = std::span(down).subspan(write.width);
    const float reciprocal = 1 / RootMeanSquare(query, write.epsilon);
    for (size_t i = 0; i < query.size(); ++i) {
      query[i] = query[i] * reciprocal * problem.q_gamma[i] + problem.q_beta[i];
    }
    const std::vector<float> up = Apply(problem.up, query, write.model_format);
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t row = token * heads + head;
      const float* own = &up[head * (nope_width + rope_width)];
      std::copy_n(own, nope_width, &nope[row * nope_width]);
      std::copy_n(own + nope_width, rope_width, &rope[row * rope_width]);
      write.rope.Apply(token, std::span(rope).subspan(row * rope_width, rope_width));
    }
  });
  StoreFloats(source, "out_q_nope", write.model_format,
              {problem.tokens, heads, problem.w_uk.outputs},
              Project(nope, problem.w_uk, write.model_format, threads));
  StoreFloats(source, "out_q_pe", write.model_format, {problem.tokens, heads, rope_width}, rope);
  return WriteCache(std::move(source), cache);
}

}  // namespace lastbit
