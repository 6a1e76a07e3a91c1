#include "verify/ops/attention/suite/families.h"

namespace lastbit::suite {
namespace {

void AddForCudaJudge(Planner& planner, const Draft& draft) {
  Trial& trial = planner.Add(draft.id, {draft.scenario}, CallMode::kFresh, Agreement::kNone);
  trial.needs_cuda_judge = true;
  trial.edition = 3;
}

}  // namespace

void AddProductionFamily(Planner& planner) {
  // Top-k lists are never as long as a context.
  if (!planner.Full() || planner.Begin("production").scenario.top_k) return;
  for (const Scores scores : {Scores::kUniform, Scores::kRandom}) {
    const std::string_view kind = scores == Scores::kUniform ? "witness" : "dense";
    const auto begin = [&](std::string_view size) {
      Draft draft = planner.Begin(Text("production-{}-{}", size, kind));
      draft.scenario.scores = scores;
      draft.scenario.values = scores == Scores::kUniform ? Values::kWitness : Values::kDense;
      return draft;
    };
    Draft prefill = begin("prefill-16384");
    prefill.scenario.heads = planner.Heads(4);
    prefill.scenario.lengths = prefill.scenario.tokens = {16384};
    prefill.scenario.causal = true;
    if (planner.TakesSeveralQueries()) AddForCudaJudge(planner, prefill);

    // Only pages can be shared, and without that the batch would take gigabytes.
    if (planner.Expanded()) continue;
    Draft batch = begin("batch-256x32768");
    batch.scenario.heads = planner.Heads(16);
    batch.scenario.lengths.assign(256, 32768);
    batch.scenario.shared_pages = true;
    AddForCudaJudge(planner, batch);
  }
}

}  // namespace lastbit::suite
