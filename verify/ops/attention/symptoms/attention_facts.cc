#include "verify/ops/attention/symptoms/attention_facts.h"

#include <cmath>
#include <map>

#include "emulator/case/placement.h"
#include "numerics/convert.h"
#include "support/text.h"

namespace lastbit::symptoms {
namespace {

using Kind = Property::Kind;
using Scope = Property::Scope;

constexpr int64_t kMostScannedSlots = 1 << 14;

// From a few of a row's keys, since every call of a run has its facts taken.
struct RoughSizes {
  double top = NAN;
  double bottom = NAN;
  double value = NAN;
};

class FactWriter {
 public:
  FactWriter(const Case& call, const AttentionProblem& problem, CallFacts& facts)
      : call_(call), problem_(problem), facts_(facts), placement_(ReadPlacement(call)) {}

  void AddOptions() {
    const Visibility& rules = problem_.visibility;
    const auto has = [&](const char* name, std::string_view a, std::string_view noun, bool value) {
      facts_.AddFlag(name, Text("the call has {}{}", a, noun), Text("the call has no {}", noun),
                     value, Kind::kOption);
    };
    has("sinks", "", "sinks", !problem_.sinks.empty());
    has("window", "a ", "window", rules.window_left != kNoWindow);
    has("right window", "a ", "right window", rules.window_right != kNoWindow);
    has("softcap", "a ", "soft cap", problem_.score.softcap > 0);
    has("alibi", "", "ALiBi", !problem_.score.slopes.empty());
    has("bias", "a ", "bias", static_cast<bool>(problem_.score.bias));
    has("mask", "a ", "mask", call_.Find("mask") != nullptr);
    has("chunk", "an ", "attention_chunk", rules.chunk > 0);
    has("top-left", "", "top-left alignment", rules.align == CausalAlign::kTopLeft);
    has("top-k", "", "top-k lists", problem_.sparse);
    has("topk_length", "", "topk_length", call_.Find("topk_length") != nullptr);
    has("second cache", "a ", "second cache", problem_.extra_pages > 0);
    has("fp8 output", "an ", "fp8 output", problem_.fp8_out.has_value());
    facts_.AddFlag("q strides", "the queries are strided", "the queries are packed",
                   placement_.query.has_value(), Kind::kOption);
    facts_.AddFlag("kv strides", "the cache is strided", "the cache is packed",
                   placement_.cache || placement_.values, Kind::kOption);
    facts_.AddFlag("causal", "the call is causal", "the call is not causal", rules.causal);
  }

  void AddTypes() {
    const RowPart& keys = problem_.keys.parts.front();
    const std::string_view query = problem_.query_format.name;
    const std::string_view cache =
        problem_.packing == CachePacking::kPlain ? keys.format.name : Name(problem_.packing);
    facts_.AddFlag("quantised", "the cache is quantised", "the cache is not quantised",
                   keys.format.Bits() <= 8);
    facts_.AddFlag(Text("queries {}", query), Text("the queries are {}", query),
                   Text("the queries are not {}", query), true);
    facts_.AddFlag(Text("cache {}", cache), Text("the cache is {}", cache),
                   Text("the cache is not {}", cache), true);
    facts_.AddFlag("many scales", "the cache has a scale for each head or token",
                   "the cache has no scale for each head or token",
                   keys.HasScalesFor(ScaleReach::kHead) || keys.HasScalesFor(ScaleReach::kRow));
  }

  void AddShapes() {
    const bool has_kv_heads = problem_.form != CacheForm::kLatent || problem_.kv_heads > 1;
    facts_.AddCount("heads", "the number of heads", problem_.heads);
    if (has_kv_heads) {
      facts_.AddCount("group", "the number of heads to a KV head",
                      problem_.heads / problem_.kv_heads);
      facts_.AddCount("kv heads", "the number of KV heads", problem_.kv_heads);
    }
    if (problem_.form != CacheForm::kLatent)
      facts_.AddCount("width", "the width of a key", problem_.qk_width);
    if (problem_.form != CacheForm::kExpanded)
      facts_.AddCount("page size", "the page size", problem_.page_size);
    facts_.AddCount("requests", "the number of requests", std::ssize(problem_.requests));
    ByRequest("keys", Kind::kLength, "the request's length",
              [](const Request& request) { return request.length; });
    ByRequest("queries", Kind::kCount, "the request's number of queries",
              [](const Request& request) { return request.tokens; });
    if (problem_.visibility.window_left != kNoWindow)
      facts_.AddCount("window_left", "window_left", problem_.visibility.window_left);
    if (IsPaged()) {
      facts_.AddByRow(
          {"partial page", Kind::kFlag, Scope::kRequest, "the request's last page is partly filled",
           "the request's last page is full"},
          [&](int64_t row) { return RequestOf(row).length % problem_.page_size != 0; });
      ByRequest("pages", Kind::kLength, "the request's number of pages",
                [](const Request& request) { return std::ssize(request.page_starts); });
    }
  }

  void AddBatch() {
    const auto [shortest, longest] =
        std::ranges::minmax_element(problem_.requests, {}, &Request::length);
    const auto [fewest, most] =
        std::ranges::minmax_element(problem_.requests, {}, &Request::tokens);
    facts_.facts.push_back(
        {{"longest", Kind::kLength, Scope::kCall, "the longest request's length"},
         {static_cast<double>(longest->length)}});
    facts_.AddCount("tokens", "the number of tokens in the batch", problem_.tokens);
    facts_.AddFlag("ragged", "the requests differ in length", "the requests are equally long",
                   shortest->length != longest->length);
    facts_.AddFlag("mixed", "the requests differ in their number of queries",
                   "the requests have equally many queries", fewest->tokens != most->tokens);
    facts_.AddFlag("empty request", "the batch has a request with no keys",
                   "every request has keys", shortest->length == 0);
    facts_.AddFlag("idle request", "the batch has a request with no queries",
                   "every request has queries", fewest->tokens == 0);
  }

  void AddMemory() {
    facts_.AddFlag("nan", "unused slots of the cache hold NaN",
                   "unused slots of the cache hold no NaN", HasNanSlot());
    if (problem_.form == CacheForm::kExpanded) return;
    const std::vector<int64_t>& ids = placement_.page_ids;
    facts_.AddCount("page id", "the largest page id",
                    ids.empty() ? problem_.pages - 1 : std::ranges::max(ids));
    std::map<const Request*, std::pair<bool, bool>> lists;  // Page 0, and holes.
    for (const int64_t row : facts_.rows) {
      const Request& request = RequestOf(row);
      if (lists.contains(&request)) continue;
      const auto in_page_0 = [&](int64_t slot) { return slot >= 0 && slot < problem_.page_size; };
      lists[&request] = {std::ranges::any_of(request.page_starts, in_page_0),
                         std::ranges::count(request.page_starts, kNoKey) > 0};
    }
    facts_.AddByRow({"page 0", Kind::kFlag, Scope::kRequest, "the request has keys in page 0",
                     "the request has no keys in page 0"},
                    [&](int64_t row) { return lists[&RequestOf(row)].first; });
    facts_.AddByRow({"holes", Kind::kFlag, Scope::kRequest, "the list has entries of -1",
                     "the list has no entries of -1"},
                    [&](int64_t row) { return lists[&RequestOf(row)].second; });
  }

  void AddNumbers() {
    std::map<int64_t, RoughSizes> sizes;
    for (const int64_t row : facts_.rows) sizes[row] = SizesOf(row);
    const auto add = [&](const char* name, const char* subject,
                         double (*value_of)(const RoughSizes&)) {
      facts_.AddByRow({name, Kind::kNumber, Scope::kRequest, subject},
                      [&](int64_t row) { return value_of(sizes[row]); });
    };
    add("top score", "the row's top score", [](const RoughSizes& own) { return own.top; });
    add("score spread", "the spread of the row's scores",
        [](const RoughSizes& own) { return own.top - own.bottom; });
    add("value size", "the size of the values", [](const RoughSizes& own) { return own.value; });
    facts_.facts.push_back(
        {{"sm_scale", Kind::kNumber, Scope::kCall, "sm_scale"}, {problem_.score.scale}});
    facts_.AddByRow({"infinite sink", Kind::kFlag, Scope::kRow, "the sink is infinite",
                     "the sink is not infinite"},
                    [&](int64_t row) {
                      return !problem_.sinks.empty() &&
                             std::isinf(problem_.sinks[row % problem_.heads]);
                    });
  }

  void AddPlaces() {
    const int64_t heads = problem_.heads;
    const int64_t group = heads / problem_.kv_heads;
    const auto count = [&](const char* name, const char* subject, const auto& value_of) {
      facts_.AddByRow({name, Kind::kCount, Scope::kRow, subject}, value_of);
    };
    const auto query_of = [&](int64_t row) { return row / heads - RequestOf(row).first_token; };
    facts_.AddByRow(
        {"empty row", Kind::kFlag, Scope::kRow, "the row sees no key", "the row sees a key"},
        [&](int64_t row) { return SpanOf(row).Size() <= 0; });
    facts_.AddByRow({"last query", Kind::kFlag, Scope::kRow, "the query is its request's last",
                     "the query is not its request's last"},
                    [&](int64_t row) { return query_of(row) + 1 == RequestOf(row).tokens; });
    facts_.AddByRow(
        {"context", Kind::kFlag, Scope::kRequest, "the request has more keys than queries",
         "the request has no more keys than queries"},
        [&](int64_t row) { return RequestOf(row).length > RequestOf(row).tokens; });
    count("request", "the request's index",
          [&](int64_t row) { return &RequestOf(row) - problem_.requests.data(); });
    count("query", "the query's index in its request", query_of);
    count("head", "the head's index", [&](int64_t row) { return row % heads; });
    if (problem_.kv_heads > 1) {
      count("kv head", "the KV head's index", [&](int64_t row) { return row % heads / group; });
      count("head in group", "the head's index in its group",
            [&](int64_t row) { return row % group; });
    }
    facts_.AddByRow({"seen", Kind::kLength, Scope::kRow, "the number of keys that the row sees"},
                    [&](int64_t row) { return std::max<int64_t>(SpanOf(row).Size(), 0); });
    count("first seen", "the first key that the row sees",
          [&](int64_t row) { return SpanOf(row).begin; });
    ByRequest("packed rows", Kind::kCount, "the request's queries times the heads to a KV head",
              [&](const Request& request) { return request.tokens * group; });
  }

 private:
  bool IsPaged() const { return !problem_.sparse && problem_.form != CacheForm::kExpanded; }

  const Request& RequestOf(int64_t row) const {
    return *(std::ranges::upper_bound(problem_.requests, row / problem_.heads, {},
                                      &Request::first_token) -
             1);
  }
  KeyRange SpanOf(int64_t row) const {
    const auto [token, head] = problem_.PlaceOf(row);
    return problem_.visibility.Span(RequestOf(row), token, head);
  }

  template <typename ValueOf>
  void ByRequest(const char* name, Kind kind, const char* subject, const ValueOf& value_of) {
    facts_.AddByRow({name, kind, Scope::kRequest, subject},
                    [&](int64_t row) { return value_of(RequestOf(row)); });
  }

  // Unused slots are mostly at the ends of the cache.
  bool HasNanSlot() const {
    const int64_t slots = problem_.Slots();
    for (int64_t i = 0; i < std::min(slots, kMostScannedSlots); ++i) {
      std::array<float, 2> first = {};
      const int64_t slot = i % 2 == 0 ? i / 2 : slots - 1 - i / 2;
      problem_.keys.ReadOperands(slot * problem_.kv_heads, Dequantization::kExact, kFp32, first);
      if (!std::isfinite(first[0])) return true;
    }
    return false;
  }

  RoughSizes SizesOf(int64_t row) const {
    constexpr int64_t kSteps = 4;
    const KeyRange span = SpanOf(row);
    const int64_t kv_head = row % problem_.heads / (problem_.heads / problem_.kv_heads);
    std::vector<float> query(problem_.qk_width);
    std::vector<float> key(problem_.qk_width);
    std::vector<float> value(problem_.value_width);
    problem_.queries.ReadOperands(row, Dequantization::kExact, kFp32, query);
    RoughSizes sizes;
    for (int64_t step = 0; step <= kSteps && span.Size() > 0; ++step) {
      const int64_t slot =
          RequestOf(row).Slot(std::min(span.begin + span.Size() * step / kSteps, span.end - 1));
      if (slot == kNoKey) continue;
      problem_.keys.ReadOperands(slot * problem_.kv_heads + kv_head, Dequantization::kExact, kFp32,
                                 key);
      double score = 0;
      for (size_t i = 0; i < key.size(); ++i) score += double{query[i]} * key[i];
      score *= problem_.score.scale;
      if (!std::isfinite(score)) continue;
      sizes.top = std::fmax(sizes.top, score);
      sizes.bottom = std::fmin(sizes.bottom, score);
      if (!std::isnan(sizes.value)) continue;
      problem_.values.ReadOperands(slot * problem_.kv_heads + kv_head, Dequantization::kExact,
                                   kFp32, value);
      sizes.value = LargestMagnitude(value);
    }
    return sizes;
  }

  const Case& call_;
  const AttentionProblem& problem_;
  CallFacts& facts_;
  Placement placement_;
};

}  // namespace

CallFacts AttentionFacts(const Case& call, const AttentionProblem& problem,
                         std::span<const float> row_ratios) {
  CallFacts facts(row_ratios, problem.Rows());
  if (facts.rows.empty()) return facts;
  FactWriter writer(call, problem, facts);
  writer.AddOptions();
  writer.AddShapes();
  writer.AddTypes();
  writer.AddMemory();
  writer.AddBatch();
  writer.AddNumbers();
  writer.AddPlaces();
  return facts;
}

}  // namespace lastbit::symptoms
