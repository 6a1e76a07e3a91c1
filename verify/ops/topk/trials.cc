#include "verify/ops/topk/trials.h"

#include <cfloat>
#include <cmath>

#include <array>
#include <numeric>
#include "emulator/attention/problem.h"
#include "emulator/indexer/replay.h"
#include "emulator/topk/topk.h"
#include "verify/ops/indexer/trials.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

constexpr int64_t kUsualK = 2048;
constexpr float kDecoy = 1e6;  // Outside a span: it would be chosen if it were visible.

// The logit at a position of a span of some length.
using Pattern = std::function<double(Random&, int64_t position, int64_t length)>;

// A row's span starts at its `begins`, or if there are none, the call gives lengths.
Case Spans(Draw& draw, const std::vector<int64_t>& lengths, std::vector<int64_t> begins,
           const Pattern& pattern) {
  const bool by_length = begins.empty();
  begins.resize(lengths.size());
  std::vector<int64_t> ends;
  for (size_t row = 0; row < lengths.size(); ++row) ends.push_back(begins[row] + lengths[row]);
  const int64_t columns = (*std::max_element(ends.begin(), ends.end()) / 256 + 1) * 256;
  std::vector<float> logits(lengths.size() * columns, kDecoy);
  for (size_t row = 0; row < lengths.size(); ++row) {
    for (int64_t i = 0; i < lengths[row]; ++i) {
      logits[row * columns + begins[row] + i] =
          static_cast<float>(pattern(draw.random, i, lengths[row]));
    }
  }
  Case made;
  made.metadata["top_k"] = std::to_string(kUsualK);
  made.tensors["logits"] = TensorOfValues(kFp32, {std::ssize(lengths), columns}, logits);
  made.tensors[by_length ? "seq_lens" : "cu_seqlen_ke"] = ListOf(ends);
  if (!by_length) made.tensors["cu_seqlen_ks"] = ListOf(begins);
  return made;
}

// `lengths` are those of the rows' spans, which start at 0 if `by_length`, else one after another.
Case Rows(Draw& draw, const std::vector<int64_t>& lengths, bool by_length, const Pattern& pattern) {
  std::vector<int64_t> begins(by_length ? 0 : lengths.size());
  if (!by_length) std::exclusive_scan(lengths.begin(), lengths.end(), begins.begin(), int64_t{0});
  return Spans(draw, lengths, std::move(begins), pattern);
}

double BestLast(Random& random, int64_t position, int64_t length) {
  return position == length - 1 ? 10 : random.Bell();
}

// Distinct values that share their leading 16 bits, the largest last.
double OneBucket(Random& /*random*/, int64_t position, int64_t /*length*/) {
  return 1 + static_cast<double>(position) * 0x1p-23;
}

double MostlyTied(Random& random, int64_t /*position*/, int64_t /*length*/) {
  return random.Chance(0.012) ? random.Uniform(1, 2) : 0;
}

double MostlyMasked(Random& random, int64_t /*position*/, int64_t /*length*/) {
  return random.Chance(0.1) ? random.Bell() : -INFINITY;
}

double Negative(Random& random, int64_t /*position*/, int64_t /*length*/) {
  const double significand = random.Uniform(1, 2);
  return -significand * Pow2(static_cast<int>(random.Between(-30, 30)));
}

constexpr std::array kPatterns = {OneBucket, BestLast, MostlyTied, MostlyMasked, Negative};
constexpr int64_t kPatternCount = std::ssize(kPatterns);

// A row's length chooses its pattern.
double AnyPattern(Random& random, int64_t position, int64_t length) {
  return kPatterns[length % kPatternCount](random, position, length);
}

// Kernels choose an algorithm by the count of rows and by their length, so each batch has a long
// row of every pattern, as far as it has rows. The last is long, and all in one bucket.
Case MixedRows(Draw& draw, int64_t rows, int64_t longest, int64_t k, bool by_length) {
  std::vector<int64_t> lengths(rows);
  for (int64_t& length : lengths) length = draw.random.Between(0, k + k / 2);
  for (int64_t i = 0; i < std::min(rows, kPatternCount); ++i) {
    lengths[rows - 1 - i * std::max<int64_t>(rows / kPatternCount, 1)] =
        longest - longest % kPatternCount - (kPatternCount - 1) * i;
  }
  std::vector<int64_t> begins(by_length ? 0 : rows);
  for (int64_t& begin : begins) begin = draw.random.Between(0, 300);
  Case made = Spans(draw, lengths, std::move(begins), AnyPattern);
  made.metadata["top_k"] = std::to_string(k);
  return made;
}

Family Fused(const Family& logits) {
  return {"fused-" + logits.id, [logits](Draw& draw) {
            Case made = logits.make(draw);
            made.metadata["top_k"] = "64";
            return made;
          }};
}

// A problem that a fault can change row by row.
struct Selection {
  TopkProblem problem;

  explicit Selection(const Planting& at) : problem(ResolveTopk(at.source)) {
    if (!problem.fused) return;
    problem.logits =
        ReplayIndexer(*problem.fused, at.profile.indexer.value_or(IndexerRecipe()), at.execution);
  }

  float* Row(int64_t token) { return problem.logits.data() + token * problem.columns; }

  // The logit of the worst key that is chosen, if some are left out.
  std::optional<float> Threshold(int64_t token) {
    const KeySpan& span = problem.spans[token];
    if (span.Length() <= problem.k) return std::nullopt;
    std::vector<float> logits(Row(token) + span.begin, Row(token) + span.end);
    std::nth_element(logits.begin(), logits.end() - problem.k, logits.end());
    return logits.end()[-problem.k];
  }

  // `change(token, index)` replaces each index other than -1.
  Case Result(const std::function<int64_t(int64_t, int64_t)>& change = {}) {
    for (float& logit : problem.logits) logit = std::isnan(logit) ? -INFINITY : logit;
    std::vector<int64_t> indices = SelectTopk(problem);
    for (int64_t token = 0; change && token < problem.tokens; ++token) {
      const auto list = std::span(indices).subspan(token * problem.k, problem.k);
      for (int64_t& index : list) index = index == kNoKey ? index : change(token, index);
      std::sort(list.begin(), list.end(), std::less<uint64_t>());
    }
    Case result;
    result.tensors["topk_indices"] = TensorOfIntegers({problem.tokens, problem.k}, indices);
    return result;
  }
};

Case BinOverflow(Planting& at) {
  Selection selection(at);
  const auto bucket = [](float logit) { return std::bit_cast<uint32_t>(logit) >> 16; };
  for (int64_t token = 0; token < selection.problem.tokens; ++token) {
    const std::optional<float> threshold = selection.Threshold(token);
    const KeySpan& span = selection.problem.spans[token];
    int64_t room = std::stoi(at.variant);
    for (int64_t key = span.begin; threshold && key < span.end; ++key) {
      float& logit = selection.Row(token)[key];
      if (bucket(logit) == bucket(*threshold) && --room < 0) logit = -INFINITY;
    }
  }
  return selection.Result();
}

Case Underfilled(Planting& at) {
  Selection selection(at);
  std::vector<std::optional<float>> tied;  // The threshold, where a key left out equals it.
  for (int64_t token = 0; token < selection.problem.tokens; ++token) {
    const std::optional<float> threshold = selection.Threshold(token);
    const KeySpan& span = selection.problem.spans[token];
    const int64_t reaching =
        std::count_if(selection.Row(token) + span.begin, selection.Row(token) + span.end,
                      [&](float logit) { return logit >= threshold.value_or(INFINITY); });
    tied.push_back(reaching > selection.problem.k ? threshold : std::nullopt);
  }
  return selection.Result([&](int64_t token, int64_t index) {
    if (selection.Row(token)[selection.problem.Origin(token) + index] != tied[token]) return index;
    return at.variant == "minus-one" ? kNoKey : 0;
  });
}

Case PaddingSelected(Planting& at) {
  constexpr int64_t kLanes = 32;
  Selection selection(at);
  for (int64_t token = 0; token < selection.problem.tokens; ++token) {
    KeySpan& span = selection.problem.spans[token];
    if (span.Length() <= selection.problem.k) continue;
    while (span.Length() % kLanes != 0 && span.end < selection.problem.columns) {
      selection.Row(token)[span.end++] = -FLT_MAX;
    }
  }
  return selection.Result();
}

Case RowStartIgnored(Planting& at) {
  Selection selection(at);
  TopkProblem& problem = selection.problem;
  if (at.variant == "offset") {
    problem.origin = problem.origin == TopkOrigin::kSpan ? TopkOrigin::kRow : TopkOrigin::kSpan;
  } else {
    for (KeySpan& span : problem.spans) span = {0, span.Length()};
  }
  return selection.Result();
}

Case CausalShifted(Planting& at) {
  Selection selection(at);
  for (KeySpan& span : selection.problem.spans) {
    span.end = std::clamp(span.end + (at.variant == "long" ? 1 : -1), span.begin,
                          selection.problem.columns);
  }
  return selection.Result();
}

Case StrideAssumed(Planting& at) {
  Selection selection(at);
  selection.problem.columns = 0;
  for (const KeySpan& span : selection.problem.spans) {
    selection.problem.columns = std::max(selection.problem.columns, span.end);
  }
  return selection.Result();
}

}  // namespace

std::vector<Family> TopkFamilies() {
  struct Design {
    std::string id;
    std::vector<int64_t> lengths;
    Pattern pattern;
  };
  const std::vector<Design> designs = {
      {"edges", {3001, 0, 1, kUsualK - 1, kUsualK, kUsualK + 1, 5000}, BestLast},
      {"one-bucket", {20000, 4100}, OneBucket},
      {"ties", {8320, 2100}, MostlyTied},
      {"masked", {4001, 2049}, MostlyMasked},
      {"negative", {2500, 6007}, Negative}};
  std::vector<Family> families;
  for (const Design& design : designs) {
    for (const bool by_length : {false, true}) {
      families.push_back({design.id + (by_length ? "-lengths" : "-spans"), [=](Draw& draw) {
                            return Rows(draw, design.lengths, by_length, design.pattern);
                          }});
    }
  }
  for (const Family& family : IndexerFamilies()) families.push_back(Fused(family));
  return families;
}

std::vector<SizedFamily> TopkSizes() {
  using enum SuiteSize;
  struct Size {
    SuiteSize suite;
    int64_t rows;
    int64_t longest;
    int64_t k = kUsualK;
  };
  const std::vector<Size> wanted = {
      {kQuick, 1, 70000},      {kQuick, 5, 140000}, {kQuick, 16, 9000, 512}, {kQuick, 33, 35000},
      {kQuick, 133, 18000},    {kFull, 2, 270000},  {kFull, 8, 70000},       {kFull, 9, 4200, 1024},
      {kFull, 32, 35000},      {kFull, 64, 9000},   {kFull, 65, 140000},     {kFull, 257, 35000},
      {kFull, 1025, 9000, 512}};
  std::vector<SizedFamily> sizes;
  for (const Size& size : wanted) {
    for (const bool by_length : {false, true}) {
      sizes.push_back({size.suite,
                       {Text("rows{}-keys{}-k{}-{}", size.rows, size.longest, size.k,
                             by_length ? "lengths" : "spans"),
                        [=](Draw& draw) {
                          return MixedRows(draw, size.rows, size.longest, size.k, by_length);
                        }}});
    }
  }
  for (const auto& [suite, family] : IndexerSizes()) sizes.push_back({suite, Fused(family)});
  return sizes;
}

std::vector<StepFault> TopkFaults() {
  using enum FaultPlace;
  return {
      {{"topk-bin-overflow",
        kRecipe,
        "Buckets logits by their leading bits, and keeps only so many of the threshold's bucket.",
        "More distinct logits than that in one bucket, the largest last.",
        {"4096", "1024", "2048", "16384"}},
       BinOverflow},
      {{"topk-underfilled",
        kRecipe,
        "Fills a list with -1 or with leftovers when ties exhaust the candidates.",
        "A hundred positive logits among thousands of zeros.",
        {"minus-one", "leftovers"}},
       Underfilled},
      {{"topk-padding-selected", kLayout,
        "Gives lanes outside the row the lowest finite value, and lets them compete.",
        "An odd row length and fewer than k finite logits, the rest -inf."},
       PaddingSelected},
      {{"indexer-row-start-ignored",
        kLayout,
        "Searches from column 0, or counts its indices from the wrong start.",
        "A span that does not start at 0, with better logits before it.",
        {"search", "offset"}},
       RowStartIgnored},
      {{"indexer-causal-shifted",
        kLayout,
        "Makes the visible span one key too long or too short.",
        "The best logit at the limit, and a better one just beyond.",
        {"long", "short"}},
       CausalShifted},
      {{"logits-stride-assumed", kLayout, "Takes the longest row's length for the row stride.",
        "Two or more rows in padded storage."},
       StrideAssumed}};
}

}  // namespace lastbit
