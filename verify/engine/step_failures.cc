#include "verify/engine/step_failures.h"

#include <algorithm>
#include <cmath>

#include "emulator/cache/cache_image.h"
#include "verify/engine/step_cuts.h"
#include "verify/engine/tensor_symptoms.h"

namespace lastbit {
namespace {

constexpr int64_t kLargestScanned = 1 << 16;  // Elements of one input.
constexpr int64_t kMostGrowth = 8;

// The axes that an Adjustment can name.
constexpr std::array<std::pair<std::string_view, FieldAxis>, 4> kNamedAxes = {
    {{"tokens", FieldAxis::kTokens},
     {"requests", FieldAxis::kRequests},
     {"heads", FieldAxis::kHeads},
     {"parts", FieldAxis::kParts}}};

int64_t FirstFailedRow(const CaseResult& result) {
  const auto found = std::ranges::find_if(result.row_ratios, [](float ratio) { return ratio > 1; });
  return found == result.row_ratios.end() ? 0 : found - result.row_ratios.begin();
}

void AddSettingFacts(const Field& field, const Case& call, CallFacts& facts) {
  const std::string& name = field.name;
  const std::optional<Attribute> value = SettingOf(field, call);
  if (!value) return;
  if (const auto* count = std::get_if<int64_t>(&*value)) facts.AddCount(name, name, *count);
  if (const auto* word = std::get_if<std::string>(&*value); word != nullptr && !word->empty()) {
    facts.AddFlag(Text("{}={}", name, *word), Text("{} is {}", name, *word),
                  Text("{} is not {}", name, *word), true);
  }
}

void AddTensorFacts(const std::string& name, const Tensor& tensor, CallFacts& facts) {
  facts.AddFlag(name, Text("the call has {}", name), Text("the call has no {}", name), true);
  if (tensor.Rank() > 1)
    facts.AddCount(name + " width", Text("the last axis of {}", name), tensor.shape.back());
  const Format* format = FormatOf(tensor.dtype);
  if (format == nullptr) return;
  facts.AddFlag(Text("{} in {}", name, format->name), Text("{} is {}", name, format->name),
                Text("{} is not {}", name, format->name), true);
}

// What an input holds, apart from a cache's unused slots.
void AddValueFacts(const std::string& name, const Tensor& tensor, CallFacts& facts) {
  const Format* format = FormatOf(tensor.dtype);
  if (tensor.Size() > kLargestScanned) return;
  if (tensor.dtype == DType::kI32 || tensor.dtype == DType::kI64) {
    facts.AddFlag(name + " -1", Text("{} holds -1", name), Text("{} holds no -1", name),
                  std::ranges::count(ReadIntegers(tensor, name), -1) > 0);
  }
  if (format == nullptr || format->Bits() < 16) return;
  double largest = 0;
  bool infinite = false;
  for (const float value : ReadFloats(tensor, name)) {
    infinite = infinite || std::isinf(value);
    if (std::isfinite(value)) largest = std::max<double>(largest, std::fabs(value));
  }
  facts.AddFlag(name + " infinite", Text("{} holds an infinity", name),
                Text("{} holds no infinity", name), infinite);
  facts.facts.push_back({{name + " size", Property::Kind::kNumber, Property::Scope::kCall,
                          Text("the largest magnitude in {}", name)},
                         {largest}});
}

}  // namespace

std::vector<Symptom> StepFailures::Measure(const Case& failed, const CaseResult& result,
                                           const Profile& profile) const {
  std::vector<Symptom> symptoms;
  if (step_.measure) symptoms = step_.measure(failed, result, profile);
  if (std::ranges::any_of(symptoms, &Symptom::Explains)) return symptoms;
  const Case right = step_.emulate(failed, profile, {});
  const Case given = step_.canonical ? step_.canonical(failed) : failed;
  for (const std::string& name : NamesWhere(step_.fields, &Field::IsOutput)) {
    if (given.Find(name) == nullptr || right.Find(name) == nullptr) continue;
    const Tensor* before =
        name.starts_with(kAfter) ? given.Find(name.substr(kAfter.size())) : nullptr;
    std::ranges::move(
        TensorSymptoms(name, given.Require(name), right.Require(name), before, result),
        std::back_inserter(symptoms));
  }
  return symptoms;
}

CallFacts StepFailures::FactsOf(const Case& call, const CaseResult& result,
                                const Profile& /*profile*/) const {
  using Kind = Property::Kind;
  using Scope = Property::Scope;
  const int64_t heads = result.row_width;
  CallFacts facts(result.row_ratios, std::max<int64_t>(std::ssize(result.row_ratios), 1));
  const std::map<FieldAxis, int64_t> sizes = AxisSizes(step_.fields, call);
  for (const auto& [name, axis] : kNamedAxes) {
    if (sizes.contains(axis))
      facts.AddCount(std::string(name), Text("the number of {}", name), sizes.at(axis));
  }
  for (const Field& field : step_.fields) {
    if (field.IsSetting()) AddSettingFacts(field, call, facts);
    const Tensor* tensor = field.IsInputTensor() ? call.Find(field.name) : nullptr;
    if (tensor != nullptr) AddTensorFacts(field.name, *tensor, facts);
  }
  for (const std::string& name : NamesWhere(step_.fields, &Field::IsInputTensor)) {
    const Tensor* tensor = call.Find(name);
    const bool is_cache = FindField(step_.fields, std::string(kAfter) + name) != nullptr;
    if (tensor != nullptr && !is_cache) AddValueFacts(name, *tensor, facts);
  }
  if (result.row_ratios.empty()) return facts;
  if (std::ssize(result.token_lengths) * heads == std::ssize(result.row_ratios)) {
    facts.AddByRow({"keys", Kind::kLength, Scope::kRow, "the number of keys that the token sees"},
                   [&](int64_t row) { return result.token_lengths[row / heads]; });
  }
  facts.AddByRow({"token", Kind::kCount, Scope::kRow, "the token's index"},
                 [&](int64_t row) { return row / heads; });
  facts.AddByRow({"head", Kind::kCount, Scope::kRow, "the head's index"},
                 [&](int64_t row) { return row % heads; });
  return facts;
}

// With a failing request in front, fewer requests do not lose the failure by leaving it out.
std::vector<Simplification> StepFailures::Simplifications(const Case& failed,
                                                          const CaseResult& result,
                                                          const Profile& /*profile*/) const {
  const int64_t token = FirstFailedRow(result) / result.row_width;
  const int64_t request = RequestOfToken(step_.fields, failed, token);
  if (request <= 0) return {};
  return {{{{"first request", static_cast<double>(request)}}}};
}

std::optional<Case> StepFailures::Adjusted(Case call, const Adjustments& adjustments) const {
  for (const auto& [name, value] : adjustments) {
    std::map<FieldAxis, int64_t> sizes = AxisSizes(step_.fields, call);
    const int64_t requests = sizes[FieldAxis::kRequests];
    const auto count = static_cast<int64_t>(value);
    if (name == "first request") {
      call = Resized(step_.fields, std::move(call), FieldAxis::kRequests, count, requests);
      continue;
    }
    const auto* named =
        std::ranges::find(kNamedAxes, name, &decltype(kNamedAxes)::value_type::first);
    if (named == kNamedAxes.end()) return std::nullopt;
    FieldAxis axis = named->second;
    if (axis == FieldAxis::kTokens && sizes[axis] != requests) return std::nullopt;
    if (axis == FieldAxis::kTokens) axis = FieldAxis::kRequests;
    if (count < 1 || count > kMostGrowth * sizes[axis]) return std::nullopt;
    call = Resized(step_.fields, std::move(call), axis, 0, count);
  }
  return call;
}

std::vector<Shrinker> StepFailures::Shrinkers(const Case& failed, const CaseResult& result) const {
  const int64_t row = FirstFailedRow(result);
  std::vector<Shrinker> shrinkers;
  for (const auto& entry : AxisSizes(step_.fields, failed)) {
    const FieldAxis axis = entry.first;
    const int64_t size = entry.second;
    if (axis == FieldAxis::kTokens || size < 2) continue;
    const int64_t wrong = axis == FieldAxis::kRequests
                              ? RequestOfToken(step_.fields, failed, row / result.row_width)
                          : axis == FieldAxis::kHeads ? row % result.row_width
                                                      : 0;
    const int64_t least = axis == FieldAxis::kParts ? 2 : 1;
    int64_t last = 0;
    for (const int64_t count : {least, size / 2, size * 3 / 4, size * 7 / 8, size - 1}) {
      if (count <= last || count < least || count >= size) continue;
      last = count;
      shrinkers.emplace_back([this, &failed, axis, wrong, count] {
        return Resized(step_.fields, failed, axis, std::max<int64_t>(wrong + 1 - count, 0), count);
      });
    }
  }
  return shrinkers;
}

}  // namespace lastbit
