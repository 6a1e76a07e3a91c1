#include "verify/run/file_findings.h"

#include "verify/profile/profile.h"

namespace lastbit {

void FileFindings::Study(const Case& source, const Profile& profile, const Execution& execution,
                         const std::string& path, CaseResult& result) {
  if (result.verdict != Verdict::kPass && result.verdict != Verdict::kFail) return;
  const auto [in_force, is_explained, wants_diagnosis] =
      traits_.Explain(source, profile, execution, result);
  Diagnosis diagnosis;
  if (wants_diagnosis) diagnosis = DiagnoseCase(source, in_force, execution, result);
  if (is_explained) return;
  LoggedCall& logged =
      logs_[{source.String("source").value_or(""), profile.name}].Add(source, result, in_force);
  logged.diagnosis = std::move(diagnosis);
  if (logged.failed && !path.empty())
    logged.saved = {SizesText(source, in_force), path, "", logged.bytes};
}

std::vector<RunFinding> FileFindings::Findings() {
  std::vector<RunFinding> findings;
  for (auto& [kernel, log] : logs_) {
    for (const FailureGroup& group : log.Groups()) findings.push_back(log.FindingOf(group));
  }
  std::ranges::stable_sort(findings, std::greater(),
                           [](const RunFinding& finding) { return finding.cases.size(); });
  std::ranges::move(traits_.Findings(), std::back_inserter(findings));
  return findings;
}

}  // namespace lastbit
