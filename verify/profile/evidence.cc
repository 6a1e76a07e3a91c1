#include "verify/profile/evidence.h"

#include <algorithm>
#include <cctype>

namespace lastbit {
namespace {

struct Family {
  std::string_view architecture;
  std::string_view models;  // Words of a device's name. Letters may follow the last digit.
};

constexpr Family kFamilies[] = {
    {"sm_70", "v100"},
    {"sm_75", "t4"},
    {"sm_80", "a100 a800 a30"},
    {"sm_86", "a10 a16 a40 a4000 a5000 a6000 3060 3070 3080 3090"},
    {"sm_89", "l4 l20 l40 ada 4060 4070 4080 4090"},
    {"sm_90", "h100 h200 h800 h20 gh200"},
    {"sm_100", "b100 b200 gb200"},
    {"sm_103", "b300 gb300"},
    {"sm_120", "blackwell 5060 5070 5080 5090"},
    {"gfx90a", "mi210 mi250"},
    {"gfx942", "mi300 mi308 mi325"},
    {"gfx950", "mi350 mi355"},
    {"ascend", "ascend ascend910"},
};

// Runs of letters, digits and underscores, in lower case.
std::vector<std::string> Words(std::string_view text) {
  std::vector<std::string> words(1);
  for (const unsigned char letter : text) {
    if (std::isalnum(letter) != 0 || letter == '_') {
      words.back() += static_cast<char>(std::tolower(letter));
    } else if (!words.back().empty()) {
      words.emplace_back();
    }
  }
  return words;
}

bool IsModel(std::string_view word, std::string_view model) {
  return word.starts_with(model) &&
         (word.size() == model.size() || word[model.size()] < '0' || word[model.size()] > '9');
}

// Of the requests that have any. Without `qo_indptr`, the queries' axes say it.
int64_t FewestQueries(const Case& source) {
  const Tensor* offsets = source.Find("qo_indptr");
  if (offsets == nullptr) {
    const Tensor* queries = source.Find(source.Find("q") != nullptr ? "q" : "q_nope");
    return queries != nullptr && queries->Rank() == 4 ? queries->shape[1] : 1;
  }
  const std::vector<int64_t> starts = ReadIntegers(*offsets, "qo_indptr");
  int64_t fewest = INT64_MAX;
  for (size_t i = 1; i < starts.size(); ++i) {
    if (starts[i] > starts[i - 1]) fewest = std::min(fewest, starts[i] - starts[i - 1]);
  }
  return fewest;
}

}  // namespace

std::string ArchitectureOf(std::string_view device) {
  const std::vector<std::string> words = Words(device);
  for (const std::string& word : words) {
    if (word.starts_with("gfx")) return word;
    // sm_90a is sm_90 with more instructions.
    if (word.starts_with("sm_")) return word.substr(0, word.find_first_not_of("0123456789", 3));
  }
  for (const Family& family : kFamilies) {
    for (const std::string& model : Words(family.models)) {
      if (std::ranges::any_of(words, [&](const auto& word) { return IsModel(word, model); })) {
        return std::string(family.architecture);
      }
    }
  }
  return "";
}

std::vector<MatrixUnit> UnitsOf(std::string_view device) {
  using enum MatrixUnit;
  const std::string architecture = ArchitectureOf(device);
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, architecture) > 0;
  };
  if (is({"sm_80", "sm_86", "sm_87"})) return {kAmpere, kIeee};
  if (is({"sm_89"})) return {kAda, kIeee};
  if (is({"sm_90"})) return {kHopperMma, kHopperWgmma, kHopperMmaK8, kIeee};
  if (is({"sm_100", "sm_103", "sm_120", "sm_121"}))
    return {kBlackwell, kHopperMma, kHopperMmaK8, kIeee};
  if (is({"gfx90a"})) return {kCdna2, kIeee};
  if (is({"gfx942"})) return {kCdna3, kIeee};
  return AllOf<MatrixUnit>();
}

std::optional<std::string> ReasonToDoubt(const Evidence& evidence, const Case& source) {
  const std::string device = source.String("device").value_or("");
  const std::string architecture = ArchitectureOf(device);
  const std::string known = ArchitectureOf(evidence.architecture);
  if (!device.empty() && !known.empty() && architecture != known) {
    return Text("the case is from another architecture, {}, than the recipe's {}",
                architecture.empty() ? device : Text("{} ({})", architecture, device),
                evidence.architecture);
  }
  if (evidence.level == EvidenceLevel::kModelled) {
    return "the recipe is only modelled, not confirmed on hardware";
  }
  int64_t width = 0;
  for (const char* name : {"q", "q_nope", "q_pe"}) {
    const Tensor* queries = source.Find(name);
    if (queries != nullptr && queries->Rank() > 0) width += queries->shape.back();
  }
  if (width > 0 && !evidence.query_widths.empty() &&
      std::ranges::count(evidence.query_widths, width) == 0) {
    return Text("the recipe is not confirmed for queries of width {}", width);
  }
  if (evidence.min_queries > 1 && FewestQueries(source) < evidence.min_queries) {
    return Text("the recipe is not confirmed for requests of fewer than {} queries",
                evidence.min_queries);
  }
  return std::nullopt;
}

}  // namespace lastbit
