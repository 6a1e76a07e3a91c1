// The op `cache_write`.
#include "verify/ops/cache_write/budget.h"
#include "verify/ops/cache_write/trials.h"
#include "verify/ops/registry.h"
#include "verify/profile/profile.h"

namespace lastbit {
namespace {

std::vector<Detail> Describe(const Case& source, const Profile& /*profile*/) {
  const CacheWrite write = ResolveCacheWrite(source).write;
  const CacheImage cache = CacheBefore(source, write);
  std::vector<std::string> parts;
  for (const RowPart& part : cache.Rows().parts) {
    parts.push_back(Text("{} {}", part.width, part.format.name));
  }
  return {{"rows", Text("{} of {} values", write.slots.size(), write.width)},
          {"norm", Text("of {} values, with epsilon {}", write.gamma.size(), write.epsilon)},
          {"RoPE", Text("of {} values, {}", write.rope.width, Name(write.rope.style))},
          {"cache", Text("{} of {}", Count(cache.Slots(), "slot"), Join(parts, " + "))}};
}

CaseResult JudgeWrite(const Case& source, const Profile& profile, Tier tier,
                      const Execution& execution) {
  RefuseExactTier(tier, "cache_write");
  const CacheWriteProblem problem = ResolveCacheWrite(source);
  std::vector<Ball> rows;
  for (const float value : problem.rows) rows.push_back({value});
  ElementJudge judge(std::ssize(problem.write.slots));
  JudgeCache(source, problem.write, std::move(rows), profile.contract.output_roundings > 1,
             execution.threads, judge);
  return judge.Result();
}

}  // namespace

Step CacheWriteStep() {
  Step step;
  step.name = "cache_write";
  step.fields = TensorFields(FieldRole::kOperand, {"kv"});
  SetAxes(step.fields, {"kv"}, {{FieldAxis::kTokens, FieldAxis::kWidth}});
  step.essential = {{"kv"}};
  AddCacheNames(step);
  step.describe = Describe;
  step.judge = JudgeWrite;
  step.emulate = [](const Case& source, const Profile&, const Execution&) {
    return WriteCache(source, ResolveCacheWrite(source));
  };
  step.families = CacheWriteFamilies();
  step.sizes = CacheWriteSizes();
  step.faults = CacheWriteFaults();
  return step;
}

}  // namespace lastbit
