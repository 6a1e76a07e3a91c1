#include "verify/api/failure_saver.h"

#include "verify/api/rerun.h"
#include "verify/run/saved_trial.h"
#include "verify/run/shrink.h"

namespace lastbit {
namespace {

constexpr int64_t kMostUnshrunkBytes = 256 << 20;

}  // namespace

// Starting a kernel afresh may take longer than all its trials. So once a failure has come again by
// itself, later ones that need no sequence are taken to do so too.
FailureSaver::Reduced FailureSaver::Reduce(TrialRun& failed, std::span<const Trial> earlier,
                                           const Profile& profile, Clock::time_point deadline) {
  Reduced reduced = {Shrink(kernel_, failed, profile, options_.Unwatched(), deadline)};
  if (is_stateless_ && failed.culprit == 0) return reduced;
  if (reduced.smaller && isolator_.Recurs(*reduced.smaller, profile)) {
    reduced.recurrence = Recurrence::kAlone;
  } else {
    reduced.smaller.reset();
    const bool recurs = isolator_.Isolate(failed, earlier, profile);
    reduced.recurrence = failed.disagreed     ? Recurrence::kNotTried
                         : !recurs            ? Recurrence::kNever
                         : failed.culprit > 0 ? Recurrence::kAfterOtherCalls
                                              : Recurrence::kAlone;
    if (reduced.recurrence == Recurrence::kAfterOtherCalls &&
        isolator_.RecursAlone(failed, profile))
      reduced.recurrence = Recurrence::kAlone;
  }
  is_stateless_ = reduced.recurrence == Recurrence::kAlone;
  return reduced;
}

std::optional<SavedFailure> FailureSaver::Save(TrialRun& failed,
                                               const std::optional<TrialRun>& smaller,
                                               const Profile& profile) {
  const TrialRun& saved = smaller ? *smaller : failed;
  const Case& call = saved.calls[saved.culprit].completed;
  CaseResult& result = failed.result;
  try {
    const std::string sizes = SizesText(call, profile);
    if (smaller) result.details.push_back({"shrunk to", sizes});
    const std::vector<std::string> files = SaveTrial(saved, options_.live.failures);
    result.rerun = RerunFiles(options_, files);
    result.path = files.back();
    return SavedFailure{sizes, result.path, result.rerun, BytesOf(call) * std::ssize(files)};
  } catch (const InputError& error) {
    result.notes.push_back(Text("The case could not be saved: {}.", error.what()));
    return std::nullopt;
  }
}

bool FailureSaver::MakeRoomFor(const TrialRun& failed) {
  int64_t bytes = unshrunk_bytes_;
  for (const CallOutcome& call : failed.calls) bytes += BytesOf(call.completed);
  if (bytes <= kMostUnshrunkBytes) unshrunk_bytes_ = bytes;
  return bytes <= kMostUnshrunkBytes;
}

}  // namespace lastbit
