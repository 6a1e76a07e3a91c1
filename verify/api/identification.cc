#include "verify/api/identification.h"

#include "verify/identify/findings.h"
#include "verify/identify/probe_kernel.h"
#include "verify/ops/registry.h"
#include "verify/profile/built_in.h"
#include "verify/run/emulated_kernel.h"
#include "verify/run/variants.h"

namespace lastbit {
namespace {

// Kernels copy each other, so a known recipe is often the answer or near it.
std::vector<Recipe> Starts(const IdentifyOptions& options, const std::optional<Profile>& chosen) {
  if (options.from_scratch) return {Recipe()};
  std::vector<Recipe> starts;
  // The search would combine any other rescale with fields that exclude it.
  if (chosen && chosen->recipe) starts.emplace_back(*chosen->recipe).rescale = Rescaling::kMultiply;
  for (const BuiltInProfile& entry : BuiltInProfiles()) {
    const Profile known = LoadProfile(std::string(entry.name));
    if (known.evidence.level != EvidenceLevel::kConfirmed || !known.recipe) continue;
    starts.push_back(*known.recipe);
    if (known.fp8_cache_recipe) starts.push_back(*known.fp8_cache_recipe);
  }
  starts.emplace_back();
  return starts;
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
        provenance = {source.name,
                      source.String("device").value_or(""),
                      source.String("source").value_or(""),
                      {problem.lse_base, problem.lse_sink, conventions.masks_invalid_indices}};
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

Identification IdentifyKernel(const IdentifyOptions& options, const std::optional<Profile>& chosen,
                              const IdentifySettings& settings, Provenance& provenance,
                              std::vector<std::string>& notes) {
  KernelOptions flags = options.flags;
  flags.profile = chosen;
  std::unique_ptr<Kernel> kernel =
      OpenEmulatedKernel(options.kernel, flags, settings.execution.threads);
  if (!kernel) kernel = OpenKernel(options.kernel, flags);
  const Abilities& variant = AttentionVariantOf(*kernel);
  const Conventions conventions = ProfileOfVariant(variant, flags).contract.conventions;
  KernelProber prober(*kernel, conventions);
  Identification found = IdentifyFromProbes([&](int round) { return prober.Run(round); }, settings);
  provenance = {options.kernel, prober.Device(), options.kernel, conventions};
  notes = prober.Notes();
  return found;
}

}  // namespace

Identified Identify(std::span<const Case> cases, const IdentifyOptions& options,
                    const std::optional<Profile>& chosen, const Execution& execution) {
  const IdentifySettings settings{
      .starts = Starts(options, chosen), .effort = options.effort, .execution = execution};
  Provenance provenance;
  std::vector<std::string> notes;
  const Identification found =
      options.kernel.empty()
          ? IdentifyFromFiles(Observe(cases, options, chosen, provenance), settings)
          : IdentifyKernel(options, chosen, settings, provenance, notes);
  std::string report = ReportText(found);
  for (const std::string& note : notes) report += Text("  note: {}\n", Printable(note));
  return {found, report, ProfileText(found, provenance)};
}

}  // namespace lastbit
