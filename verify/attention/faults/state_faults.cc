// Results that depend on more than the call's own inputs for a request.
#include <algorithm>

#include "support/random.h"
#include "verify/attention/faults/defect.h"
#include "verify/faults/catalogue.h"

namespace lastbit {
namespace {

int64_t TotalLength(const AttentionProblem& problem) {
  int64_t total = 0;
  for (const Request& request : problem.requests) total += request.length;
  return total;
}

// The plan was made for the first call that looked alike, and holds that call's lengths.
void KeepPlan(const Scene& scene, Defect& defect) {
  const AttentionProblem& now = scene.problem;
  for (const Case& call : scene.earlier) {
    const AttentionProblem then = ResolveAttention(call, scene.conventions);
    const bool alike = then.tokens == now.tokens && then.heads == now.heads &&
                       then.requests.size() == now.requests.size();
    if (!alike || (defect.Is("total") && TotalLength(then) != TotalLength(now))) continue;
    MistakeLengths(scene, defect, [&now, then, clamps = defect.Is("clamped")](int64_t request) {
      const int64_t length = then.requests[request].length;
      return clamps ? std::min(length, now.requests[request].length) : length;
    });
    return;
  }
}

// The live prefix ends with the last request that has keys.
void KeepPadding(const Scene& scene, Defect& defect) {
  if (scene.earlier.empty()) return;
  const AttentionProblem then = ResolveAttention(scene.earlier.back(), scene.conventions);
  std::vector<int64_t> lengths;
  for (const Request& request : scene.problem.requests) lengths.push_back(request.length);
  for (int64_t i = std::ssize(lengths) - 1; i >= 0 && lengths[i] == 0; --i) {
    if (i < std::ssize(then.requests)) lengths[i] = then.requests[i].length;
  }
  MistakeLengths(scene, defect, [lengths](int64_t request) { return lengths[request]; });
  if (then.requests.size() > lengths.size() && then.tokens > scene.problem.tokens) {
    defect.breaches = {Breach::kOverrun};
  }
}

// Split rows are summed in scratch memory, which still holds the last call's sums.
void KeepWorkspace(const Scene& scene, Defect& defect) {
  if (defect.Is("poison")) {
    defect.finish = [](FinishedRow& row) {
      if (row.IsSplit()) row.FillWithNan();
    };
    return;
  }
  if (scene.earlier.empty()) return;
  const std::vector<float> left = ReadFloats(scene.earlier.back().Require("out"), "out");
  defect.finish = [left, heads = scene.problem.heads](FinishedRow& row) {
    const size_t first = (row.view.token * heads + row.view.head) * row.out.size();
    for (size_t i = 0; row.IsSplit() && i < row.out.size() && first + i < left.size(); ++i) {
      row.out[i] += left[first + i];
    }
  };
}

// A call with the same inputs overwrites the result with itself, which nobody can see.
void ReuseOutput(const Scene& scene, Defect& defect) {
  const int64_t size = scene.problem.Rows() * scene.problem.value_width;
  for (Case call : scene.earlier) {
    if (call.Require("out").Size() != size) continue;
    call.tensors.erase("out");
    call.tensors.erase("lse");
    if (!ChangedTensors(call, scene.source).empty()) defect.breaches = {Breach::kResultOverwritten};
  }
}

// Imitates the symptom only. The draws differ from call to call of a sequence.
void Race(const Scene& scene, Defect& defect) {
  constexpr double kChance = 1.0 / 128;
  defect.slot = [&scene](int64_t request, int64_t position, int64_t slot) {
    const int64_t tile = scene.recipe.tile;
    Random random((scene.earlier.size() << 48) + (request << 24) + position / tile);
    return position >= tile && random.Chance(kChance) ? scene.Slot(request, position - tile) : slot;
  };
}

void SplitByBatch(const Scene& scene, Defect& defect) {
  constexpr int64_t kParts = 16;
  const int64_t tile = scene.recipe.tile;
  const int64_t chunk = (TotalLength(scene.problem) / (kParts * tile) + 1) * tile;
  defect.splits = [&scene, tile, chunk](int64_t request, std::vector<Split>& splits) {
    const int64_t length = scene.problem.requests[request].length;
    splits.clear();
    for (int64_t begin = 0; begin < length || begin == 0; begin += chunk) {
      splits.push_back({begin, std::min(begin + chunk, length), tile});
    }
  };
}

}  // namespace

std::vector<AttentionFault> StateFaults() {
  using enum FaultPlace;
  return {
      {.name = "stale-plan",
       .place = kState,
       .wrong = "A plan is kept by the batch's shape or total length, with the lengths in it.",
       .exposed_by = "Two calls that are alike in that, but whose requests differ in length.",
       .variants = {"shape", "total", "clamped"},
       .plant = KeepPlan},
      {.name = "stale-padding-metadata",
       .place = kState,
       .wrong = "Only the live requests' metadata is refreshed, but the rest is still acted on.",
       .exposed_by = "A large batch, and then a smaller or padded one.",
       .plant = KeepPadding},
      {.name = "dirty-workspace",
       .place = kState,
       .wrong = "Splits are summed into scratch memory that nothing has cleared.",
       .exposed_by = "A split row in a second call, or poisoned scratch memory.",
       .variants = {"leftover", "poison"},
       .depends = Depends::kOnSplits,
       .plant = KeepWorkspace},
      {.name = "output-buffer-reused",
       .place = kState,
       .wrong = "Calls of one shape all return the same tensor.",
       .exposed_by = "Looking at a result again after a call with other data.",
       .plant = ReuseOutput},
      {.name = "race",
       .place = kState,
       .wrong = "Now and then a tile is used before it is loaded, and holds the one before.",
       .exposed_by = "Many tiles in which every key matters, and repeated calls.",
       .breaks = Agreement::kRepeatable,
       .plant = Race},
      {.name = "batch-dependent-split",
       .place = kRecipe,
       .wrong = "The size of a request's splits follows from the whole batch's load.",
       .exposed_by = "One request in different batches, compared bit for bit.",
       .contract = "generic-strict",
       .breaks = Agreement::kBatchInvariant,
       .plant = SplitByBatch},
  };
}

}  // namespace lastbit
