#include "verify/engine/fault.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace lastbit {
namespace {

// A fault explains a failure if it leaves no more than this share of the distance.
constexpr double kUnexplainedShare = 0.1;

// The sum of relative differences, each at most 1, so that NaN and a wrong index count like any
// other gross error. Codes that are not floats are either equal or not.
double Distance(const Tensor& a, const Tensor& b) {
  if (a.dtype != b.dtype || a.Size() != b.Size()) return static_cast<double>(a.Size());
  const Format* format = FormatOf(a.dtype);
  double distance = 0;
  if (format == nullptr || *format == kE2m1) {
    const Tensor x = Contiguous(a);
    const Tensor y = Contiguous(b);
    const int64_t size = ElementSize(a.dtype);
    for (int64_t at = 0; at < a.Size() * size; at += size) {
      distance += std::equal(x.data + at, x.data + at + size, y.data + at) ? 0 : 1;
    }
    return distance;
  }
  const std::vector<float> x = ReadFloats(a, "result");
  const std::vector<float> y = ReadFloats(b, "result");
  for (size_t i = 0; i < x.size(); ++i) {
    if (x[i] == y[i] || (std::isnan(x[i]) && std::isnan(y[i]))) continue;
    const double relative = std::fabs(x[i] - y[i]) / (std::fabs(x[i]) + std::fabs(y[i]));
    distance += std::isfinite(relative) ? relative : 1;
  }
  return distance;
}

double Distance(const Case& a, const Case& b) {
  double distance = 0;
  for (const std::string& name : ChangedTensors(a, b)) {
    distance += Distance(a.Require(name), b.Require(name));
  }
  return distance;
}

}  // namespace

std::string PlantedFault::Spelling() const {
  if (fault->variants.empty() || variant == fault->variants.front()) return fault->name;
  return Text("{}:{}", fault->name, variant);
}

std::string BreachText(Breach breach) {
  return breach == Breach::kOverrun ? "The kernel wrote past the end of an output."
                                    : "The kernel overwrote the result of an earlier call.";
}

CatalogueMatches FaultModel::Diagnose(const Failure& failure, const CaseResult& /*result*/,
                                      const Profile& profile, const Execution& execution) const {
  const auto distance_of = [&](const PlantedFault& planted) {
    return Distance(
        failure.completed,
        Emulate(failure.completed, failure.earlier, profile, planted, execution).completed);
  };
  const double whole = distance_of({});
  std::vector<std::pair<double, PlantedFault>> fits;
  for (const Fault& fault : List()) {
    std::pair<double, PlantedFault> best = {kUnexplainedShare * whole, {}};
    for (const PlantedFault& planted : VariantsOf(fault)) {
      const double left = distance_of(planted);
      if (left < best.first) best = {left, planted};
    }
    if (best.second.fault != nullptr) fits.push_back(best);
  }
  std::ranges::stable_sort(fits, {}, &std::pair<double, PlantedFault>::first);
  CatalogueMatches matches;
  for (const auto& [left, planted] : fits) {
    matches.suspects.push_back(
        {planted, left == 0 ? "gives the kernel's output bit for bit"
                            : Text("removes {:.1f}% of the error", 100 * (1 - left / whole))});
  }
  return matches;
}

std::vector<PlantedFault> VariantsOf(const Fault& fault) {
  if (fault.variants.empty()) return {{&fault, ""}};
  std::vector<PlantedFault> all;
  for (const std::string& variant : fault.variants) all.push_back({&fault, variant});
  return all;
}

std::vector<std::string> ChangedTensors(const Case& a, const Case& b) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : a.tensors) {
    const Tensor* other = b.Find(name);
    if (other == nullptr || other->data == tensor.data) continue;
    const size_t bytes = tensor.Size() * ElementSize(tensor.dtype);
    if (tensor.dtype != other->dtype || tensor.shape != other->shape ||
        (bytes > 0 && std::memcmp(Contiguous(tensor).data, Contiguous(*other).data, bytes) != 0)) {
      names.push_back(name);
    }
  }
  return names;
}

}  // namespace lastbit
