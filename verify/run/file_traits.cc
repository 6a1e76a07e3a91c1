#include "verify/run/file_traits.h"

#include "verify/ops/registry.h"
#include "verify/run/trait_search.h"

namespace lastbit {
namespace {

class FileSearch final : public TraitSearch {
 public:
  FileSearch(const Case& source, const Profile& profile, Tier tier, const Execution& execution)
      : source_(source), profile_(profile), tier_(tier), execution_(execution.Unwatched()) {}

  JudgedCall Rejudge(std::span<const KernelTrait> traits) override {
    return {VerifyCase(source_, WithTraits(profile_, traits), tier_, execution_), source_};
  }

  const std::string& Contradiction() const { return contradiction_; }

 private:
  // What a case states outranks every profile.
  bool Accepts(const KernelTrait& trait, const Case& call, const Contract& /*contract*/) override {
    const auto stated = std::ranges::find_if(
        trait.clauses, [&](const Clause& clause) { return call.metadata.contains(clause.key); });
    if (stated == trait.clauses.end()) return true;
    if (trait.certain) {
      contradiction_ =
          Text("The results fit {}, but the case's metadata says otherwise.", stated->Line());
    }
    return false;
  }

  const Case& source_;
  const Profile& profile_;
  Tier tier_;
  Execution execution_;
  std::string contradiction_;
};

}  // namespace

FileTraits::Explanation FileTraits::Explain(const Case& source, const Profile& profile,
                                            const Execution& execution, CaseResult& result) {
  if (result.verdict != Verdict::kFail || result.tier == Tier::kExact) return {profile};
  const std::string origin = one_kernel_ ? "" : source.String("source").value_or("");
  Declarations& declared =
      subjects_.try_emplace({origin, profile.name}, Subject{profile, {}}).first->second.declared;
  FileSearch search(source, profile, result.tier, execution);
  const TraitExplanation found =
      search.Explain({result, source}, profile.contract, declared.Traits());
  const bool is_new = declared.Add(found.traits, result.name);

  Profile in_force = profile;
  if (!found.complete && !declared.Traits().empty()) {
    CaseResult rest = search.Rejudge(declared.Traits()).result;
    if (rest.verdict == Verdict::kFail) {
      in_force = WithTraits(profile, declared.Traits());
      result = std::move(rest);
      result.notes.push_back(
          Text("It is judged as if its profile declared {}.", KeysText(declared.Traits())));
    }
  }
  if (!search.Contradiction().empty()) result.notes.push_back(search.Contradiction());
  if (found.complete) result.notes.push_back(found.Note());
  if (found.complete && !is_new) result.details.clear();
  return {in_force, found.complete, found.WantsDiagnosis()};
}

std::vector<RunFinding> FileTraits::Findings() const {
  std::vector<RunFinding> findings;
  for (const auto& [name, subject] : subjects_) {
    std::ranges::move(subject.declared.Findings(subject.profile), std::back_inserter(findings));
  }
  std::ranges::stable_sort(findings, std::greater(),
                           [](const RunFinding& finding) { return finding.cases.size(); });
  return findings;
}

std::vector<KernelTrait> FileTraits::Traits() const {
  std::vector<KernelTrait> traits;
  for (const auto& [name, subject] : subjects_) {
    std::ranges::copy(subject.declared.Traits(), std::back_inserter(traits));
  }
  return traits;
}

}  // namespace lastbit
