#include "verify/api/live_identification.h"

#include <algorithm>
#include <utility>

#include "verify/api/suite_run.h"
#include "verify/identify/probe_kernel.h"
#include "verify/identify/shape_learner.h"
#include "verify/run/variants.h"

namespace lastbit {
namespace {

// What the kernel's own contract says of the inputs that it takes and the way that it is called.
std::vector<Clause> ClausesToKeep(const Contract& stated) {
  std::vector<Clause> clauses = Changes(Contract(), stated);
  std::erase_if(clauses, [](const Clause& clause) {
    return !clause.key.starts_with("reads_") && clause.key != "infinite_sinks" &&
           clause.key != "batch_invariant";
  });
  return clauses;
}

// The profile's limits, and those that the flags add.
Supports LimitsOf(Supports supports, const Abilities& variant, const KernelOptions& flags) {
  const auto limit = [](const std::string& flag, const std::vector<int64_t>& left,
                        std::vector<int>& list) {
    if (!flag.empty()) list.assign(left.begin(), left.end());
  };
  limit(flags.heads, variant.heads, supports.heads);
  limit(flags.kv_heads, variant.kv_heads, supports.kv_heads);
  limit(flags.head_dims, variant.head_dims, supports.head_dims);
  limit(flags.page_sizes, variant.page_sizes, supports.page_sizes);
  if (flags.dtypes.empty()) return supports;
  supports.dtypes = variant.dtypes;
  supports.kv_formats = variant.kv_formats;
  return supports;
}

// If a known kernel has the very recipe that was found, its overrides are the best first guess.
void AdoptOverrides(const IdentifySettings& settings, const Observations& probes,
                    Identification& found) {
  for (const Profile& known : settings.known) {
    const auto agrees = [&](const std::shared_ptr<const Observation>& probe) {
      const bool other = found.fp8_cache_recipe && HasFp8Cache(probe->problem);
      const Recipe recipe = RequireRecipe(known, probe->problem);
      if (recipe == (other ? *found.fp8_cache_recipe : found.recipe)) return true;
      return probe != probes.front() &&
             Total(CompareEach(recipe, FirstSamples({probe}), settings.execution.threads))
                     .differing == 0;
    };
    if (known.overrides.empty() || !std::ranges::all_of(probes, agrees)) continue;
    found.recipe = RequireRecipe(known);
    found.fp8_cache_recipe = known.fp8_cache_recipe;
    found.overrides = known.overrides;
    return;
  }
}

class LiveIdentifier {
 public:
  LiveIdentifier(const KernelOpener& open, const KernelOptions& flags, IdentifySettings settings)
      : open_(open),
        flags_(flags),
        settings_(std::move(settings)),
        kernel_(open(flags, settings_.execution.threads)),
        variant_(AttentionVariantOf(*kernel_)),
        stated_(ProfileOfVariant(variant_, flags)),
        prober_(*kernel_, stated_.contract.conventions) {}

  Identification Run(const std::string& name, Provenance& provenance,
                     std::vector<std::string>& notes) {
    const Observations probes = prober_.Run(0);
    settings_.units = UnitsOf(prober_.Device());
    const auto probe = [&](int round) {
      return SplitLike(probes.front()->problem, round == 0 ? probes : prober_.Run(round));
    };
    Identification found = IdentifyFromProbes(probe, settings_);
    notes = prober_.Notes();
    provenance = {name,
                  prober_.Device(),
                  name,
                  stated_.contract.conventions,
                  ClausesToKeep(stated_.contract),
                  LimitsOf(stated_.supports, variant_, flags_)};
    if (!found.IsExact()) return found;
    AdoptOverrides(settings_, probes, found);
    return Confirmed(found, probes, provenance, notes);
  }

 private:
  // Runs the quick suite, and learns from it, until the recipe passes or nothing more is learnt.
  // What is returned has been through the suite just as it is.
  Identification Confirmed(Identification found, const Observations& probes, Provenance& provenance,
                           std::vector<std::string>& notes) {
    constexpr int kMostRuns = 5;
    ShapeLearner learner(
        probes, [&](const AttentionProblem& like) { return prober_.RunLike(like); }, settings_);
    Identification best = found;
    for (int count = 1;; ++count) {
      Profile profile = ParseProfile(ProfileText(found, provenance), "the identified profile");
      profile.evidence = {};
      // The kernel's own profile tells the emulator what to compute, and others how they are
      // called.
      KernelOptions called = flags_;
      called.profile = stated_;
      called.profile->contract = WithClauses(stated_.contract, provenance.clauses);
      SuiteRun run = RunQuickExactly([&] { return open_(called, 1); }, variant_.op, profile,
                                     settings_.execution.threads);
      found.suite = run.tally;
      run.widths.insert(found.query_widths.begin(), found.query_widths.end());
      found.query_widths.assign(run.widths.begin(), run.widths.end());
      if (!best.suite || run.tally.Failures() <= best.suite->Failures()) best = found;
      if (run.tally.Failures() == 0 || count == kMostRuns) return best;
      for (const Clause& clause : run.conventions) {
        provenance.clauses.push_back(clause);
        notes.push_back(Text("the kernel needs {}, which the profile declares", clause.Line()));
        best.suite.reset();  // The trials change with it.
      }
      if (learner.Learn(run.differing, run.matching, profile, found)) {
        std::erase(found.unsettled, "empty_output");
      } else if (run.conventions.empty()) {
        return best;
      }
    }
  }

  const KernelOpener& open_;
  const KernelOptions& flags_;
  IdentifySettings settings_;
  std::unique_ptr<Kernel> kernel_;
  Abilities variant_;
  Profile stated_;
  KernelProber prober_;
};

}  // namespace

Identification IdentifyLive(const std::string& name, const KernelOpener& open,
                            const KernelOptions& flags, const IdentifySettings& settings,
                            Provenance& provenance, std::vector<std::string>& notes) {
  return LiveIdentifier(open, flags, settings).Run(name, provenance, notes);
}

}  // namespace lastbit
