#include "verify/ops/indexer/trials.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "emulator/case/arrays.h"
#include "emulator/indexer/replay.h"
#include "verify/ops/attention/fields.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

constexpr double kFullRange = 128;  // The deviation of values that were scaled to fill e4m3.

struct Requests {
  std::vector<int64_t> lengths;
  std::vector<int64_t> queries;
};

Case Queries(Draw& draw, const Requests& requests, int64_t heads, int64_t width) {
  const int64_t tokens = std::reduce(requests.queries.begin(), requests.queries.end());
  heads = draw.Heads(heads);
  Case made;
  made.tensors["q"] = TensorOfValues(kE4m3, {tokens, heads, width},
                                     draw.Values(tokens * heads * width, kFullRange));
  made.tensors["weights"] =
      TensorOfValues(kFp32, {tokens, heads}, draw.Values(tokens * heads, 1e-4));
  return made;
}

// They span a factor of 16, so that no key's scale can stand in for another's.
float KeyScale(Draw& draw) {
  const double significand = draw.random.Uniform(1, 2);
  return static_cast<float>(significand * Pow2(draw.random.Between(-9, -6)));
}

Case InSpans(Draw& draw, const Requests& requests, int64_t heads, int64_t width) {
  Case made = Queries(draw, requests, heads, width);
  std::vector<int64_t> begins;
  std::vector<int64_t> ends;
  int64_t keys = 0;
  for (size_t i = 0; i < requests.lengths.size(); ++i) {
    for (int64_t later = requests.queries[i] - 1; later >= 0; --later) {
      begins.push_back(keys);
      ends.push_back(keys + std::max<int64_t>(requests.lengths[i] - later, 0));
    }
    keys += requests.lengths[i];
  }
  std::vector<float> scales(keys);
  for (float& scale : scales) scale = KeyScale(draw);
  made.tensors["k"] = TensorOfValues(kE4m3, {keys, width}, draw.Values(keys * width, kFullRange));
  made.tensors["k_scale"] = TensorOfValues(kFp32, {keys}, scales);
  made.tensors["cu_seqlen_ks"] = ListOf(begins);
  made.tensors["cu_seqlen_ke"] = ListOf(ends);
  return made;
}

// Unused slots hold NaN, in their keys and their scales.
Case Paged(Draw& draw, const Requests& requests, int64_t heads, int64_t width) {
  Case made = Queries(draw, requests, heads, width);
  const int64_t page_size = draw.PageSize(64);
  const Tensor table = draw.ShuffledTable(requests.lengths, page_size);
  const std::vector<int64_t> pages = ReadIntegers(table, "block_table");
  const Shape shape = {PagesFor(requests.lengths, page_size), page_size, width + 4};
  std::vector bytes(shape[0] * shape[1] * shape[2], std::byte{0xFF});
  for (size_t i = 0; i < requests.lengths.size(); ++i) {
    for (int64_t key = 0; key < requests.lengths[i]; ++key) {
      std::byte* page = &bytes[pages[i * table.shape[1] + key / page_size] * page_size * shape[2]];
      const Tensor values = TensorOfValues(kE4m3, {width}, draw.Values(width, kFullRange));
      const float scale = KeyScale(draw);
      std::memcpy(page + key % page_size * width, values.data, width);
      std::memcpy(page + page_size * width + key % page_size * sizeof scale, &scale, sizeof scale);
    }
  }
  made.tensors["kv_cache"] = TensorOfBytes(DType::kU8, shape, std::move(bytes));
  made.tensors["block_table"] = table;
  made.tensors["seq_lens"] = ListOf(requests.lengths);
  made.tensors["qo_indptr"] = OffsetsOf(requests.queries);
  made.metadata["max_context_len"] = std::to_string(table.shape[1] * page_size);
  return made;
}

std::vector<float> Replayed(const Planting& at, const IndexerProblem& problem) {
  return ReplayIndexer(problem, at.profile.indexer.value_or(IndexerRecipe()), at.execution);
}

Case WithLogits(Planting& at, const IndexerProblem& problem, std::span<const float> logits) {
  StoreFloats(at.source, "logits", problem.out_format, {problem.tokens, problem.columns}, logits);
  return at.source;
}

Case LogitsWrong(Planting& at) {
  static constexpr float kOne = 1;
  IndexerProblem problem = ResolveIndexer(at.source);
  if (at.variant == "no-weights") std::fill(problem.weights.begin(), problem.weights.end(), 1);
  if (at.variant == "no-scale") {
    problem.scales = RowAddresses();
    problem.scales.base = reinterpret_cast<const std::byte*>(&kOne);
  }
  std::vector<float> logits = Replayed(at, problem);
  if (at.variant == "no-relu" || at.variant == "relu-last") {  // x = max(0, x) - max(0, -x)
    for (float& value : problem.queries) value = -value;
    const std::vector<float> negated = Replayed(at, problem);
    for (size_t i = 0; i < logits.size(); ++i) {
      if (std::isinf(logits[i])) continue;
      logits[i] -= negated[i];
      if (at.variant == "relu-last") logits[i] = std::max(logits[i], 0.0F);
    }
  }
  return WithLogits(at, problem, logits);
}

// Keys are fetched 128 bytes apart. What that finds beyond the page's keys is taken as zero.
Case DimAssumed(Planting& at) {
  constexpr int64_t kAssumed = 128;
  IndexerProblem problem = ResolveIndexer(at.source);
  if (problem.page_size == 0) return at.correct(at.source);
  const Tensor cache = PlanarCache(at.source, problem.width);
  std::vector<std::byte> keys(cache.shape[0] * problem.page_size * problem.width);
  for (int64_t i = 0; i < std::ssize(keys); ++i) {
    const int64_t slot = i / problem.width;
    const int64_t offset = slot % problem.page_size * kAssumed + i % problem.width;
    if (offset >= problem.page_size * problem.width) continue;
    const std::byte code = problem.keys.Row(slot - slot % problem.page_size)[offset];
    if (std::isfinite(Decode(std::to_integer<uint32_t>(code), problem.operands))) keys[i] = code;
  }
  problem.keys = RowAddresses(TensorOfBytes(
      DType::kU8, {cache.shape[0], problem.page_size, problem.width}, std::move(keys)));
  return WithLogits(at, problem, Replayed(at, problem));
}

}  // namespace

FieldTable IndexerInputFields() {
  using enum FieldAxis;
  FieldTable fields = JoinFields(
      {TensorFields(FieldRole::kOperand,
                    {"q", "weights", "k", "k_scale", "cu_seqlen_ks", "cu_seqlen_ke", "kv_cache"}),
       BorrowedFields({"block_table", "seq_lens", "qo_indptr"}), UnpassedFields({"kv_format"})});
  SetAxes(fields, {"q"}, {{kTokens, kHeads, kWidth}});
  SetAxes(fields, {"weights"}, {{kTokens, kHeads}});
  SetAxes(fields, {"cu_seqlen_ks", "cu_seqlen_ke"}, {{kTokens}});
  return fields;
}

std::vector<Family> IndexerFamilies() {
  std::vector<Family> families = {
      {"ragged",
       [](Draw& draw) {
         return InSpans(draw, {{1, 257, 0, 300}, {1, 3, 1, 5}}, 64, 128);
       }},
      {"long",
       [](Draw& draw) {
         return InSpans(draw, {{4099}, {2}}, 32, 128);
       }},
      {"paged",
       [](Draw& draw) {
         return Paged(draw, {{63, 64, 65, 700}, {1, 1, 1, 1}}, 64, 128);
       }},
      {"paged-two-queries",
       [](Draw& draw) {
         return Paged(draw, {{2, 129, 500}, {2, 2, 2}}, 32, 128);
       }},
      {"paged-ragged", [](Draw& draw) {
         return Paged(draw, {{70, 0, 200}, {3, 1, 2}}, 32, 128);
       }}};
  for (const int64_t width : {32, 64}) {
    families.push_back({Text("width{}", width), [width](Draw& draw) {
                          return InSpans(draw, {{130, 200}, {2, 2}}, 32, width);
                        }});
    families.push_back({Text("paged-width{}", width), [width](Draw& draw) {
                          return Paged(draw, {{130, 200}, {2, 2}}, 32, width);
                        }});
  }
  return families;
}

std::vector<SizedFamily> IndexerSizes() {
  using enum SuiteSize;
  struct Size {
    SuiteSize suite;
    int64_t requests;
    int64_t queries;
    int64_t longest;
  };
  std::vector<SizedFamily> sizes;
  for (const bool paged : {false, true}) {
    // Pages are for decoding, and spans for prefill.
    const std::vector<Size> wanted =
        paged ? std::vector<Size>{{kQuick, 1, 1, 1},     {kQuick, 1, 1, 8193}, {kQuick, 33, 2, 300},
                                  {kQuick, 133, 1, 130}, {kFull, 8, 2, 2049},  {kFull, 64, 1, 1025},
                                  {kFull, 257, 2, 257},  {kFull, 1025, 1, 70}, {kFull, 2, 1, 65601},
                                  {kFull, 1, 2, 131072}}
              : std::vector<Size>{{kQuick, 1, 1, 1},    {kQuick, 1, 129, 257}, {kQuick, 17, 3, 130},
                                  {kFull, 1, 512, 512}, {kFull, 3, 343, 769},  {kFull, 133, 2, 70},
                                  {kFull, 1, 5, 65601}};
    for (const Size& size : wanted) {
      const auto make = [size, paged](Draw& draw) {
        Requests requests = {{}, std::vector(size.requests, size.queries)};
        for (int64_t i = 0; i < size.requests; ++i) {
          requests.lengths.push_back(draw.random.Between(size.queries, size.longest));
        }
        requests.lengths.back() = size.longest;
        return (paged ? Paged : InSpans)(draw, requests, size.queries == 1 ? 64 : 32, 128);
      };
      sizes.push_back({size.suite,
                       {Text("{}batch{}-queries{}-keys{}", paged ? "paged-" : "", size.requests,
                             size.queries, size.longest),
                        make}});
    }
  }
  return sizes;
}

bool HasForwardSpans(const Case& call) {
  const Tensor* begins = call.Find("cu_seqlen_ks");
  const Tensor* ends = call.Find("cu_seqlen_ke");
  return begins == nullptr || ends == nullptr ||
         std::ranges::equal(ReadIntegers(*begins, "cu_seqlen_ks"),
                            ReadIntegers(*ends, "cu_seqlen_ke"), std::less_equal());
}

std::vector<StepFault> IndexerFaults() {
  return {
      {{"indexer-logits-wrong",
        FaultPlace::kRecipe,
        "Omits the key's scale, the ReLU or the head weights, or applies the ReLU after the sum.",
        "Widely varying scales, and weights of both signs.",
        {"no-scale", "no-relu", "no-weights", "relu-last"}},
       LogitsWrong},
      {{"indexer-dim-assumed", FaultPlace::kLayout,
        "Addresses paged keys as if the head size were 128.", "Head sizes 32 and 64."},
       DimAssumed}};
}

}  // namespace lastbit
