#include "tests/faults/hunt.h"

#include <algorithm>

#include "verify/faults/diagnosis.h"
#include "verify/faults/emulated_kernel.h"
#include "verify/op.h"

namespace lastbit::test {

Hints HintsFor(std::string table, const CatalogueEntry& entry) {
  std::erase(table, '`');
  size_t at = table.find(Text("\n| {} | {} |", entry.planted.Spelling(), OpOf(entry)));
  if (at == std::string::npos) return {};
  std::vector<std::string> cells;
  for (at += 2; table[at] == ' '; at = table.find('|', at) + 1) {
    cells.push_back(table.substr(at + 1, table.find('|', at) - at - 2));
  }
  const bool misses = cells.at(3) == "**missed**";
  return {misses ? "" : cells.at(3), cells.at(4), misses};
}

std::optional<TrialRun> Hunt(const CatalogueEntry& entry, SuiteSize size, std::string_view hint) {
  const Profile profile = LoadProfile(entry.planted.fault->contract);
  const std::unique_ptr<Kernel> kernel = MakeEmulatedKernel(profile, entry, 1);
  const Abilities& path = kernel->Paths().front();
  std::vector<Trial> trials = OpNamed(path.op).Suite(path, profile, size, 0);
  std::ranges::stable_partition(trials, [&](const Trial& trial) { return trial.id == hint; });
  for (const Trial& trial : trials) {
    TrialRun run = RunAndKeepTrial(*kernel, trial, profile, Tier::kTight, {});
    if (run.result.verdict == Verdict::kFail) return run;
  }
  return std::nullopt;
}

std::string FirstSuspect(const CatalogueEntry& entry, TrialRun run) {
  Diagnostician().Diagnose(run, LoadProfile(entry.planted.fault->contract), {});
  return run.result.diagnosis.empty() ? "" : run.result.diagnosis.front();
}

std::string OpOf(const CatalogueEntry& entry) {
  return entry.model->Paths().at(entry.planted.fault->path).op;
}

}  // namespace lastbit::test
