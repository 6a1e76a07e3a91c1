#include "verify/run/diagnosis.h"

#include <algorithm>
#include <cctype>

#include "verify/engine/failure_model.h"
#include "verify/ops/registry.h"

namespace lastbit {
namespace {

constexpr size_t kMostSuspects = 5;

// Of one kernel's failures.
constexpr int kAlwaysMeasured = 24;
constexpr int kMeasuredOfFamily = 2;
constexpr int kMostMeasuredLarge = 4;
constexpr int64_t kLargeBytes = 8 << 20;
constexpr int kAlwaysSearched = 2;
constexpr int kMostFullSearches = 6;
constexpr double kEffortOfFirstSearch = 0.5;
constexpr double kEffortOfLaterSearch = 0.05;
constexpr double kEffortInHurry = 0.005;

// The first line of a message, as a symptom. Messages that differ only in their figures are one.
Symptom SymptomOfMessage(std::string_view message, Insight insight) {
  std::string text(message.substr(0, message.find('\n')));
  if (text.ends_with('.')) text.pop_back();
  if (text.empty()) text = "The call failed";
  text.front() = static_cast<char>(std::toupper(static_cast<unsigned char>(text.front())));
  std::string key = text;
  std::erase_if(key,
                [](unsigned char letter) { return std::isdigit(letter) != 0 || letter == '/'; });
  // Each message of the kernel's is a family of its own. A verdict's summary tells nothing apart.
  key.insert(0, insight == Insight::kBare ? "call/" : "call ");
  return {key, insight, text};
}

std::vector<Symptom> MeasureFailedRows(const Case& completed, const CaseResult& result,
                                       const Profile& profile) {
  if (!result.known_defect.empty()) return {{"known/defect", Insight::kCause, result.known_defect}};
  try {
    const bool has_rows = !result.row_ratios.empty();
    if (has_rows) return OpNamed(completed.OpName()).Failures().Measure(completed, result, profile);
  } catch (const InputError&) {
    return {};  // The verdict's own words stand in.
  } catch (const std::bad_alloc&) {
    return {};
  }
  return {};
}

void NoteSymptom(const std::vector<Symptom>& symptoms, CaseResult& result) {
  if (!result.known_defect.empty()) return;  // It has its note.
  const auto best = std::ranges::min_element(symptoms, {}, &Symptom::insight);
  if (best != symptoms.end() && !best->key.starts_with("call"))
    result.notes.push_back(best->text + '.');
}

void Report(const CatalogueMatches& matches, CaseResult& result, Diagnosis& diagnosis) {
  std::vector<std::string>& notes = result.notes;
  notes.insert(notes.end(), matches.observations.begin(), matches.observations.end());
  diagnosis.searched = matches.exhaustive || !matches.suspects.empty() || matches.replayed;
  if (matches.suspects.empty()) {
    notes.emplace_back(
        matches.exhaustive
            ? "No catalogue fault explains this."
            : "No catalogue fault that was tried explains this; to save time, some were not.");
    return;
  }
  const auto& [planted, evidence, tentative] = matches.suspects.front();
  notes.push_back(Text("{} cause: {}. {} Replaying it {}.", tentative ? "Possible" : "Likely",
                       planted.Spelling(), planted.fault->wrong, evidence));
  std::vector<std::string> others;
  for (const Suspect& suspect : matches.suspects) {
    if (result.diagnosis.size() == kMostSuspects) break;
    if (!result.diagnosis.empty()) others.push_back(suspect.planted.Spelling());
    result.diagnosis.push_back(suspect.planted.fault->name);
    if (!suspect.tentative) diagnosis.fitting_faults.push_back(suspect.planted.fault->name);
  }
  if (!others.empty()) notes.push_back(Text("Also possible: {}.", Join(others, ", ")));
}

// Calls `investigate(model)` and reports what it finds.
template <typename Investigate>
void SearchCatalogue(const Case& completed, CaseResult& result, Diagnosis& diagnosis,
                     const Investigate& investigate) {
  if (!result.known_defect.empty()) return;
  try {
    if (const FaultModel* model = OpNamed(completed.OpName()).Faults())
      Report(investigate(*model), result, diagnosis);
  } catch (const InputError& error) {
    result.notes.push_back(Text("There is no diagnosis: {}.", error.what()));
  } catch (const std::bad_alloc&) {
    result.notes.emplace_back("There is not enough memory for a diagnosis.");
  }
}

}  // namespace

int64_t BytesOf(const Case& call) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : call.tensors)
    bytes += tensor.Size() * ElementSize(tensor.dtype);
  return bytes;
}

std::vector<Symptom> SymptomsOf(const TrialRun& failed, const Profile& profile) {
  const CallOutcome& culprit = failed.calls[failed.culprit];
  if (culprit.status != CallOutcome::Status::kRan)
    return {SymptomOfMessage(culprit.message, Insight::kKind)};
  std::vector<Symptom> symptoms;
  if (std::ranges::any_of(failed.result.row_ratios, [](float ratio) { return ratio > 1; }) ||
      culprit.breaches.empty())
    symptoms = MeasureFailedRows(culprit.completed, failed.result, profile);
  for (const BreachReport& breach : culprit.breaches)
    symptoms.push_back(SymptomOfMessage(breach.sentence, Insight::kKind));
  if (symptoms.empty()) symptoms.push_back(SymptomOfMessage(failed.result.summary, Insight::kBare));
  return symptoms;
}

Diagnosis DiagnoseCase(const Case& completed, const Profile& profile, const Execution& execution,
                       CaseResult& result) {
  if (result.verdict != Verdict::kFail) return {};
  Diagnosis diagnosis;
  diagnosis.symptoms = MeasureFailedRows(completed, result, profile);
  if (diagnosis.symptoms.empty())
    diagnosis.symptoms = {SymptomOfMessage(result.summary, Insight::kBare)};
  NoteSymptom(diagnosis.symptoms, result);
  Failure failure{completed};
  failure.measured = std::ranges::any_of(diagnosis.symptoms, &Symptom::Explains);
  SearchCatalogue(completed, result, diagnosis, [&](const FaultModel& model) {
    return model.Diagnose(failure, result, profile, {execution.threads});
  });
  return diagnosis;
}

// The first failures, and some of each later family, in which a second bug may show.
bool Diagnostician::IsSampled(const TrialRun& run) {
  const std::string& id = run.result.name;
  const CallOutcome& culprit = run.calls[run.culprit];
  if (culprit.status != CallOutcome::Status::kRan || !run.result.known_defect.empty()) return true;
  int& of_family = measured_by_family_[id.substr(0, id.find('-'))];
  if (measured_ >= kAlwaysMeasured && of_family >= kMeasuredOfFamily) return false;
  if (BytesOf(culprit.completed) > kLargeBytes &&
      (measured_ >= kAlwaysMeasured || measured_large_++ >= kMostMeasuredLarge))
    return false;
  ++measured_;
  ++of_family;
  return true;
}

Diagnosis Diagnostician::Diagnose(TrialRun& run, const Profile& profile,
                                  const Execution& execution) {
  if (run.result.verdict != Verdict::kFail) return {};
  Diagnosis diagnosis;
  if (IsSampled(run)) diagnosis.symptoms = SymptomsOf(run, profile);
  NoteSymptom(diagnosis.symptoms, run.result);
  const CallOutcome& culprit = run.calls[run.culprit];
  if (culprit.status != CallOutcome::Status::kRan) return diagnosis;
  std::vector<Case> earlier;
  for (size_t i = 0; i < run.culprit; ++i) {
    if (run.calls[i].status == CallOutcome::Status::kRan) earlier.push_back(run.calls[i].completed);
  }
  Failure failure{culprit.completed, earlier};
  failure.measured = std::ranges::any_of(diagnosis.symptoms, &Symptom::Explains);
  if (run.disagreed) failure.broken = run.agreement;
  for (const BreachReport& breach : culprit.breaches) {
    // No catalogue fault makes a stray write.
    if (breach.kind != Breach::kStrayWrite) failure.breaches = {breach.kind};
  }
  SearchCatalogue(culprit.completed, run.result, diagnosis, [&](const FaultModel& model) {
    CatalogueMatches matches =
        Investigate(model, failure, run.result, profile, {execution.threads});
    Remember(model, matches);
    return matches;
  });
  return diagnosis;
}

CatalogueMatches Diagnostician::Investigate(const FaultModel& model, Failure failure,
                                            const CaseResult& result, const Profile& profile,
                                            const Execution& execution) {
  for (const Record& record : records_) {
    if (record.model == &model && failure.likely.size() < kMostSuspects)
      failure.likely.push_back(record.fault);
  }
  int& searches = full_searches_[&model];
  if (searches >= kAlwaysSearched) {
    failure.hurried = true;
    failure.effort = kEffortInHurry;
    CatalogueMatches matches = model.Diagnose(failure, result, profile, execution);
    if (!matches.suspects.empty() || searches >= kMostFullSearches) return matches;
    failure.hurried = false;
  }
  failure.effort = searches++ == 0 ? kEffortOfFirstSearch : kEffortOfLaterSearch;
  return model.Diagnose(failure, result, profile, execution);
}

void Diagnostician::Remember(const FaultModel& model, const CatalogueMatches& matches) {
  for (const Suspect& suspect : matches.suspects) {
    auto record = std::ranges::find(records_, suspect.planted.fault, &Record::fault);
    if (record == records_.end()) record = records_.insert(record, {suspect.planted.fault, &model});
    ++record->explained;
    record->first += &suspect == matches.suspects.data() ? 1 : 0;
  }
  std::ranges::stable_sort(records_, std::greater(), [](const Record& record) {
    return std::pair(record.explained, record.first);
  });
}

}  // namespace lastbit
