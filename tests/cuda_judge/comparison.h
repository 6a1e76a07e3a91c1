// Holds the CUDA judge to the CPU's.
#pragma once

#include <mutex>
#include <string>

#include "support/gpu.h"
#include "support/random.h"
#include "verify/engine/result.h"
#include "verify/profile/profile.h"

namespace lastbit::test {

// Threads may share one. It prints what it has seen when it ends.
class JudgeComparison {
 public:
  explicit JudgeComparison(const Gpu& gpu) : gpu_(gpu) {}
  JudgeComparison(const JudgeComparison&) = delete;
  JudgeComparison& operator=(const JudgeComparison&) = delete;
  ~JudgeComparison();

  // Expects the same verdict, and worst ratios within 1%.
  void Verdicts(const Case& call, const Profile& profile, Tier tier, const std::string& name);
  // Expects the same of the allowances for gain and scale, which few verdicts show.
  void Trends(const Case& call, const Profile& profile, const std::string& name);

  int64_t Seen(Verdict verdict) const { return seen_[static_cast<size_t>(verdict)]; }

 private:
  const Gpu& gpu_;
  std::mutex mutex_;
  std::array<int64_t, NamesOf(Verdict{}).size()> seen_ = {};
  double furthest_ = 0;
  std::string furthest_name_;
};

struct DrawnCall {
  Case completed;
  Profile profile;
};

// A hostile case, with any storage and rules, from a random recipe. About half are then spoilt.
DrawnCall DrawCall(int64_t seed, int64_t longest);

}  // namespace lastbit::test
