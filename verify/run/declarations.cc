#include "verify/run/declarations.h"

#include <filesystem>
#include <set>
#include <sstream>

#include "support/files.h"

namespace lastbit {

std::vector<Clause> ClausesOfTraits(std::span<const KernelTrait> traits) {
  std::vector<Clause> clauses;
  for (const KernelTrait& trait : traits) {
    for (const Clause& clause : trait.clauses) {
      std::erase_if(clauses, [&](const Clause& earlier) { return earlier.key == clause.key; });
      clauses.push_back(clause);
    }
  }
  return clauses;
}

Profile WithTraits(Profile profile, std::span<const KernelTrait> traits) {
  profile.contract = WithClauses(profile.contract, ClausesOfTraits(traits));
  return profile;
}

std::string KeysText(std::span<const KernelTrait> traits) {
  std::vector<std::string> lines;
  for (const Clause& clause : ClausesOfTraits(traits)) lines.push_back(clause.Line());
  return Join(lines, ", ");
}

std::string ExtendingProfile(const Profile& base, std::span<const MeasuredClause> clauses,
                             std::string_view description, const std::string& saved_as) {
  namespace fs = std::filesystem;
  const bool is_file = !base.built_in && Exists(base.name);
  const std::string name = is_file || base.built_in ? base.name : "generic";
  fs::path place = is_file ? fs::absolute(name) : fs::path(name);
  if (is_file && !saved_as.empty() && !IsStream(saved_as)) {
    place = "." / fs::proximate(place, fs::absolute(saved_as).parent_path());
  }
  std::ostringstream quoted;
  quoted << place;  // With the escapes that TOML has too.
  std::string text = Text("version = 1\nextends = {}\n", quoted.str());
  if (!description.empty()) text += Text("description = {}\n", TomlString(description));
  text += "\n[contract]\n";
  // What a flag changed, or all of a profile that was made in a program.
  for (const Clause& clause : Changes(LoadProfile(name).contract, base.contract)) {
    const auto replaces = [&](const MeasuredClause& one) { return one.clause.key == clause.key; };
    if (std::ranges::any_of(clauses, replaces)) continue;
    text += Text("{}{}\n", clauses.empty() ? "" : "# As given.\n", clause.Line());
  }
  for (const auto& [clause, reason] : clauses) text += Text("# {}\n{}\n", reason, clause.Line());
  return text;
}

bool Declarations::Add(std::span<const KernelTrait> traits, const std::string& case_name) {
  const size_t before = traits_.size();
  for (const KernelTrait& trait : traits) {
    const std::vector<Clause> known = ClausesOfTraits(traits_);
    const auto is_known = [&](const Clause& clause) {
      return std::ranges::count(known, clause) > 0;
    };
    if (!std::ranges::all_of(trait.clauses, is_known)) traits_.push_back(trait);
    const std::pair sighting(trait.name, case_name);
    if (!case_name.empty() && std::ranges::count(sightings_, sighting) == 0) {
      sightings_.push_back(sighting);
    }
  }
  return traits_.size() > before;
}

std::vector<std::string> Declarations::CasesOf(const std::string& name) const {
  std::vector<std::string> cases;
  for (const auto& [trait, case_name] : sightings_) {
    if (trait == name) cases.push_back(case_name);
  }
  return cases;
}

void Declarations::Retract(const std::string& name, const std::string& case_name) {
  const auto trait = std::ranges::find(traits_, name, &KernelTrait::name);
  RunFinding& finding = retracted_[name];
  finding.summary = Text(
      "The kernel's paths disagree: some rows need {}, but others, as in {}, are right only "
      "without it.",
      KeysText({&*trait, 1}), case_name);
  finding.cases = CasesOf(name);
  std::erase_if(traits_, [&](const KernelTrait& each) { return each.name == name; });
}

std::vector<RunFinding> Declarations::Findings(const Profile& base) const {
  std::vector<RunFinding> findings;
  for (const auto& [name, finding] : retracted_) findings.push_back(finding);
  if (traits_.empty()) return findings;
  const std::string profile = ExtendingProfile(WithTraits(base, traits_));
  std::set<std::string> done;
  for (const KernelTrait& first : traits_) {
    if (!done.insert(first.name).second) continue;
    std::vector<KernelTrait> alike = traits_;
    std::erase_if(alike, [&](const KernelTrait& trait) { return trait.name != first.name; });
    RunFinding& finding = findings.emplace_back();
    finding.summary = alike.back().summary;
    finding.profile = profile;
    for (const Clause& clause : ClausesOfTraits(alike)) finding.keys.push_back(clause.Line());
    finding.cases = CasesOf(first.name);
  }
  return findings;
}

}  // namespace lastbit
