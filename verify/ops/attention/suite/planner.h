// Collects a suite's trials, and keeps each within what the kernel can express.
#pragma once

#include "verify/engine/trial.h"
#include "verify/ops/attention/suite/adjust.h"
#include "verify/profile/contract.h"

namespace lastbit::suite {

inline constexpr int kLatentWidth = 512;

// A trial while its family is shaping it.
struct Draft {
  std::string id;
  Random random;  // Depends on the seed and the id alone, so `quick` is a part of `full`.
  Scenario scenario;
};

class Planner {
 public:
  Planner(const Abilities& abilities, const Contract& contract, SuiteSize size, uint64_t seed);

  bool Full() const { return size_ == SuiteSize::kFull; }
  const Abilities& Kernel() const { return abilities_; }
  const Contract& Promised() const { return contract_; }
  const std::vector<Types>& AllTypes() const { return types_; }
  bool Expanded() const { return abilities_.op == "attention"; }
  bool Separate() const { return abilities_.op == Name(CacheForm::kPaged); }
  bool Latent() const { return !Expanded() && !Separate(); }
  bool Paged() const;
  bool TakesTopK() const { return abilities_.Takes("topk_indices"); }
  // Without `causal` there is no telling which mask several queries would get.
  bool TakesSeveralQueries() const;

  // The supported value nearest to `wanted`. A kernel of separate caches is compiled anew for each
  // head count, so there it is always the same, and only a Geometry changes it.
  int Heads(int64_t wanted) const;
  int64_t PageSize(int64_t wanted) const;
  int HeadDim(int64_t wanted) const;

  // Moves the heads and KV heads to the supported pair with the nearest group.
  void FitHeads(Scenario& scenario) const;
  // Changes what does not matter to any family. Adding a scenario does so.
  void Fit(Scenario& scenario) const;

  // Witness inputs with one query a request and no sinks. Types, pages, scale and what fills unused
  // memory are drawn at random. The lengths are for the family to set.
  Draft Begin(const std::string& id) const;

  // Adds the draft as a trial of one call, or as a skipped one if the kernel cannot express it.
  void Add(const Draft& draft);
  // Likewise, to run after the trials of earlier editions.
  void Add(const Draft& draft, int edition);
  Trial& Add(const std::string& id, std::vector<Scenario> calls, CallMode mode, Agreement agreement,
             std::string excuse = "");
  // For calls that no scenario describes.
  void Add(Trial trial);

  std::vector<Trial> TakeTrials() { return std::move(trials_); }

 private:
  std::string Obstacle(const Scenario& scenario) const;
  void FitStorage(Scenario& scenario) const;
  std::string IdSuffix() const;

  const Abilities& abilities_;
  const Contract& contract_;
  SuiteSize size_;
  uint64_t seed_;
  std::vector<Types> types_;
  std::shared_ptr<const ScenarioLimits> limits_;  // For the trials, which outlive the planner.
  std::vector<Trial> trials_;
};

}  // namespace lastbit::suite
