#include "verify/ops/merge/trials.h"

#include <cfloat>

#include "emulator/merge/merge_states.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

constexpr int64_t kWidth = 128;

struct Design {
  std::string id;
  double level = 5;        // Of the LSEs. Every second token has the opposite sign.
  float empty_mark = 0;    // If not 0, tokens go through every pattern of empty parts.
  float empty_output = 0;  // What an empty part holds.
  bool square = false;     // As many tokens as heads, so that no shape shows the LSE's layout.
  std::map<std::string, std::string, std::less<>> metadata = {};
};

struct Extent {
  int64_t tokens = 9;
  int64_t heads = 16;
  int64_t width = kWidth;
};

// `parts` is 0 for a prefix and a suffix.
Case States(Draw& draw, const Design& design, int64_t parts, const Extent& extent = {}) {
  const int64_t width = extent.width;
  const int64_t count = parts == 0 ? 2 : parts;
  const int64_t heads = draw.Heads(extent.heads);
  const int64_t tokens = design.square ? heads : extent.tokens;
  const int64_t rows = tokens * heads;
  std::vector<float> out = draw.Values(count * rows * width, 1);
  std::vector<float> lse = draw.Values(count * rows, 1.5);
  for (int64_t i = 0; i < count * rows; ++i) {
    const int64_t token = i % rows / heads;
    lse[i] += static_cast<float>(token % 2 == 0 ? design.level : -design.level);
    if (design.empty_mark == 0 || (token >> (i / rows % 3) & 1) == 0) continue;
    lse[i] = design.empty_mark;
    std::fill_n(&out[i * width], width, design.empty_output);
  }
  Case made;
  made.metadata = design.metadata;
  if (tokens == heads) made.metadata.emplace("lse_layout", Name(LseLayout::kTokensHeads));
  if (parts > 0) {
    made.tensors = {{"part_out", TensorOfValues(draw.format, {parts, tokens, heads, width}, out)},
                    {"part_lse", TensorOfValues(kFp32, {parts, tokens, heads}, lse)}};
    return made;
  }
  for (const int64_t part : {0, 1}) {
    const std::string name = part == 0 ? "prefix" : "suffix";
    made.tensors[name + "_out"] =
        TensorOfValues(draw.format, {tokens, heads, width},
                       std::span(out).subspan(part * rows * width, rows * width));
    made.tensors[name + "_lse"] =
        TensorOfValues(kFp32, {tokens, heads}, std::span(lse).subspan(part * rows, rows));
  }
  return made;
}

// The suffix is the leading part of a wider buffer, as when values were padded to a key's width.
Case Padded(Draw& draw) {
  Case made = States(draw, {}, 0);
  Shape shape = made.Require("suffix_out").shape;
  shape[2] = 192;
  made.tensors["suffix_out"] = draw.Noise(shape, 1);
  made.metadata["v_head_dim"] = std::to_string(kWidth);
  return made;
}

MergeProblem ProblemOf(const Planting& at) {
  return ResolveMerge(at.source, at.profile.contract.conventions.lse_base);
}

AttentionOutputs Merged(const MergeProblem& problem, const Planting& at) {
  return MergeStates(problem, ValueOf(at.profile.contract.empty_lse.front()));
}

// Makes NaN of the rows for which `spoils(the parts' LSEs)`.
std::function<Case(Planting&)> NanWhere(bool (*spoils)(std::span<const float>)) {
  return [spoils](Planting& at) {
    const MergeProblem problem = ProblemOf(at);
    AttentionOutputs merged = Merged(problem, at);
    for (int64_t row = 0; row < problem.Rows(); ++row) {
      std::vector<float> lses;
      for (const AttentionOutputs& part : problem.parts) lses.push_back(part.lse[row]);
      if (!spoils(lses)) continue;
      merged.lse[row] = NAN;
      std::fill_n(&merged.out[row * problem.width], problem.width, NAN);
    }
    return WithMerged(at.source, problem, merged);
  };
}

bool StartsWithTwoEmpty(std::span<const float> lses) {
  return lses.size() > 1 && MarksEmpty(lses[0]) && MarksEmpty(lses[1]);
}

bool HasPlusInfinity(std::span<const float> lses) {
  return std::count(lses.begin(), lses.end(), INFINITY) > 0;
}

bool LeavesRangeOfExp(std::span<const float> lses) {
  float top = -INFINITY;
  for (const float lse : lses) top = MarksEmpty(lse) ? top : std::max(top, lse);
  return !MarksEmpty(top) && (top > std::log(FLT_MAX) || top < std::log(FLT_TRUE_MIN));
}

Case SharedStride(Planting& at) {
  if (at.source.Find("prefix_out") == nullptr) return at.correct(at.source);
  MergeProblem problem = ProblemOf(at);
  const std::vector<float> suffix = ReadFloats(at.source.Require("suffix_out"), "suffix_out");
  const int64_t stride = at.source.Require("prefix_out").shape.back();
  for (int64_t i = 0; i < problem.Rows() * problem.width; ++i) {
    const int64_t from = i / problem.width * stride + i % problem.width;
    problem.parts[1].out[i] = from < std::ssize(suffix) ? suffix[from] : 0;
  }
  return WithMerged(at.source, problem, Merged(problem, at));
}

Case WrongBase(Planting& at) {
  MergeProblem problem = ProblemOf(at);
  problem.lse_base = problem.lse_base == LseBase::kE ? LseBase::kTwo : LseBase::kE;
  return WithMerged(at.source, problem, Merged(problem, at));
}

Case LayoutSwapped(Planting& at) {
  const MergeProblem problem = ProblemOf(at);
  if (problem.tokens == problem.heads) {
    at.source.metadata["lse_layout"] =
        Name(problem.lse_layout == LseLayout::kTokensHeads ? LseLayout::kHeadsTokens
                                                           : LseLayout::kTokensHeads);
  }
  return at.correct(at.source);
}

}  // namespace

std::vector<Family> MergeFamilies() {
  const std::vector<Design> designs = {
      {"plain"},
      {"far", 150},
      {"empty", 5, -INFINITY},
      {"empty-plus-inf", 5, INFINITY},
      {"empty-holds-nan", 5, -INFINITY, NAN},
      {"square", 5, 0, 0, true},
      {"heads-first", 5, 0, 0, true, {{"lse_layout", "heads-tokens"}}},
      {"base2", 5, -INFINITY, 0, false, {{"lse_base", "2"}}}};
  std::vector<Family> families = {{"pair-padded", Padded}};
  for (const Design& design : designs) {
    families.push_back({"pair-" + design.id, [=](Draw& draw) { return States(draw, design, 0); }});
    families.push_back({"parts-" + design.id, [=](Draw& draw) { return States(draw, design, 3); }});
  }
  families.push_back({"parts-one", [](Draw& draw) { return States(draw, {}, 1); }});
  families.push_back({"parts-many", [](Draw& draw) { return States(draw, {}, 37); }});
  return families;
}

std::vector<SizedFamily> MergeSizes() {
  using enum SuiteSize;
  struct Size {
    SuiteSize suite;
    int64_t parts;  // A pair gets the same extent.
    Extent extent;
  };
  const std::vector<Size> wanted = {
      {kQuick, 2, {1, 3, 128}},   {kQuick, 8, {3, 128, 128}}, {kQuick, 65, {2, 5, 512}},
      {kQuick, 4, {257, 2, 64}},  {kQuick, 5, {33, 20, 80}},  {kFull, 129, {8, 16, 128}},
      {kFull, 257, {1, 8, 512}},  {kFull, 16, {64, 32, 256}}, {kFull, 3, {1025, 7, 96}},
      {kFull, 32, {5, 128, 512}}, {kFull, 2, {66000, 1, 64}}};
  std::vector<SizedFamily> sizes;
  for (const bool pair : {true, false}) {
    for (const Size& size : wanted) {
      const Extent& extent = size.extent;
      sizes.push_back(
          {size.suite,
           {Text("{}-tokens{}-heads{}-width{}", pair ? "pair" : Text("parts{}", size.parts),
                 extent.tokens, extent.heads, extent.width),
            [=](Draw& draw) {
              return States(draw, {"", 5, -INFINITY}, pair ? 0 : size.parts, size.extent);
            }}});
    }
  }
  return sizes;
}

std::vector<StepFault> MergeFaults() {
  using enum FaultPlace;
  return {{{"merge-both-empty-nan", kRecipe,
            "Subtracts the larger of two LSEs although both mark empty parts.",
            "A row that is empty in the first two parts."},
           NanWhere(StartsWithTwoEmpty)},
          {{"merge-posinf-empty", kRecipe, "Takes only -inf for the mark of an empty part.",
            "An empty part marked +inf."},
           NanWhere(HasPlusInfinity)},
          {{"merge-unstable", kRecipe, "Takes exp(LSE) without subtracting the maximum.",
            "LSEs above 100 or below -110."},
           NanWhere(LeavesRangeOfExp)},
          {{"merge-shared-stride", kLayout, "Reads the second state with the first one's strides.",
            "One packed state, and one that is 128 values of a 192-wide buffer."},
           SharedStride},
          {{"merge-wrong-base", kRecipe, "Merges natural LSEs with exp2, or base-2 ones with exp.",
            "Parts of unequal mass."},
           WrongBase},
          {{"merge-lse-layout-swapped", kLayout,
            "Reads and writes LSEs as heads by tokens instead of tokens by heads, or the reverse.",
            "As many tokens as heads."},
           LayoutSwapped}};
}

}  // namespace lastbit
