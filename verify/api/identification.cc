#include "verify/api/identification.h"

#include <algorithm>
#include <set>

#include "verify/api/live_identification.h"
#include "verify/identify/findings.h"
#include "verify/identify/triton_recipes.h"
#include "verify/ops/registry.h"
#include "verify/profile/built_in.h"
#include "verify/run/emulated_kernel.h"

namespace lastbit {
namespace {

// Kernels copy each other, so a known recipe is often the answer or near it.
IdentifySettings SettingsFor(const IdentifyOptions& options, const std::optional<Profile>& chosen,
                             const Execution& execution) {
  IdentifySettings settings{.effort = options.effort, .execution = execution};
  if (options.from_scratch) return settings;
  if (chosen && chosen->recipe) settings.known.push_back(*chosen);
  for (const BuiltInProfile& entry : BuiltInProfiles()) {
    const Profile known = LoadProfile(std::string(entry.name));
    if (known.evidence.level == EvidenceLevel::kConfirmed && known.recipe) {
      settings.known.push_back(known);
    }
  }
  std::ranges::copy(TritonRecipes(), std::back_inserter(settings.starts));
  return settings;
}

// A profile is needed only for what the case leaves unsaid, so an unknown name is no obstacle.
Conventions ConventionsFor(const Case& source, const std::optional<Profile>& chosen) {
  try {
    return ProfileFor(source, chosen).contract.conventions;
  } catch (const InputError&) {
    return {};
  }
}

Observations Observe(std::span<const Case> cases, const IdentifyOptions& options,
                     const std::optional<Profile>& chosen, Provenance& provenance) {
  Observations files;
  for (const Case& source : cases) {
    try {
      if (!CacheFormOf(source.OpName())) {
        Refuse("only attention can be identified, but the op is '{}'", source.OpName());
      }
      CheckFields(source);
      const Conventions conventions = ConventionsFor(source, chosen);
      AttentionProblem problem = ResolveAttention(source, conventions);
      if (problem.fp8_out) Refuse("an fp8 output shows too little of a kernel to identify it");
      StoredOutputs outputs = ResolveOutputs(source, problem);
      for (const RowTile& tile : RowTiles(problem)) {
        RequireFiniteOperands(problem, tile, Dequantization::kExact);
      }
      if (files.empty()) {
        provenance = {source.name, source.String("device").value_or(""),
                      source.String("source").value_or(""), conventions};
        provenance.conventions.lse_base = problem.lse_base;
        provenance.conventions.lse_sink = problem.lse_sink;
      }
      files.push_back(
          std::make_shared<Observation>(Observation{std::move(problem), std::move(outputs), {}}));
    } catch (const InputError& error) {
      const size_t place = files.size();
      Refuse("{}: {}", place < options.cases.size() ? options.cases[place] : source.name,
             error.what());
    }
  }
  if (files.size() > 1) provenance.origin += " and " + Count(std::ssize(files) - 1, "more case");
  return files;
}

// Those of the cases' device, if all that name one agree.
std::vector<MatrixUnit> UnitsOfCases(std::span<const Case> cases) {
  std::set<std::string> architectures;
  for (const Case& source : cases) {
    if (const auto device = source.String("device")) architectures.insert(ArchitectureOf(*device));
  }
  return UnitsOf(architectures.size() == 1 ? *architectures.begin() : "");
}

}  // namespace

Identified Identify(std::span<const Case> cases, const IdentifyOptions& options,
                    const std::optional<Profile>& chosen, const Execution& execution) {
  IdentifySettings settings = SettingsFor(options, chosen, execution);
  Provenance provenance;
  std::vector<std::string> notes;
  Identification found;
  if (options.kernel.empty()) {
    settings.units = UnitsOfCases(cases);
    found = IdentifyFromFiles(Observe(cases, options, chosen, provenance), settings);
  } else {
    KernelOptions flags = options.flags;
    flags.profile = chosen;
    const auto open = [&](const KernelOptions& own, int threads) {
      std::unique_ptr<Kernel> emulated = OpenEmulatedKernel(options.kernel, own, threads);
      return emulated ? std::move(emulated) : OpenKernel(options.kernel, own);
    };
    found = IdentifyLive(options.kernel, open, flags, settings, provenance, notes);
  }
  std::string report = ReportText(found);
  for (const std::string& note : notes) report += Text("  note: {}\n", Printable(note));
  return {found, report, ProfileText(found, provenance)};
}

}  // namespace lastbit
