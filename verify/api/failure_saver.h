// Saves the failures of a live kernel, as small as they still fail.
#pragma once

#include "verify/api/options.h"
#include "verify/run/failure_log.h"
#include "verify/run/isolate.h"

namespace lastbit {

class FailureSaver {
 public:
  using Clock = std::chrono::steady_clock;

  // The arguments must outlive it.
  FailureSaver(Kernel& kernel, const VerifyOptions& options)
      : kernel_(kernel), options_(options), isolator_(kernel, options.Unwatched()) {}

  struct Reduced {
    std::optional<TrialRun> smaller;
    Recurrence recurrence = Recurrence::kNotTried;
  };

  // Shrinks `failed`. If it needs a trial among `earlier` to fail, that one's calls are put in
  // front of its own.
  Reduced Reduce(TrialRun& failed, std::span<const Trial> earlier, const Profile& profile,
                 Clock::time_point deadline);

  // Saves `smaller` if there is one, and else `failed`, whose result says where it is or why not.
  std::optional<SavedFailure> Save(TrialRun& failed, const std::optional<TrialRun>& smaller,
                                   const Profile& profile);

  // Whether there is room for it at its full size. A kernel that fails every trial must not fill
  // the disk.
  bool MakeRoomFor(const TrialRun& failed);

 private:
  Kernel& kernel_;
  const VerifyOptions& options_;
  Isolator isolator_;
  bool is_stateless_ = false;  // As far as its failures have shown.
  int64_t unshrunk_bytes_ = 0;
};

}  // namespace lastbit
