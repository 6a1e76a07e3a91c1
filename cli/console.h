// The command's output streams.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "support/parallel.h"

namespace lastbit {

void Print(std::string_view text);

// Leaves standard output to a report: from now on `Print` writes to standard error. Returns false
// if another report has it already.
bool ReserveStandardOutput();

// "lastbit: <message>" on standard error.
void PrintError(std::string_view message);

// On standard error, once the work has proved slow: a bar on a terminal, and elsewhere a line now
// and then.
class ProgressBar {
 public:
  explicit ProgressBar(int64_t items);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Clear(); }

  // For work on item number `item`. It reports to this bar, so it must not outlive it.
  Execution For(int64_t item, int threads, const Gpu* gpu = nullptr);

  // Later lines say how many have failed, since their reports wait for the end of the run.
  void CountFailure(const std::string& name);

  // Call before printing anything else.
  void Clear();

 private:
  using Clock = std::chrono::steady_clock;
  void Show(double share);

  int64_t items_;
  bool on_terminal_;
  bool visible_ = false;
  int64_t failures_ = 0;
  std::string first_failure_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_draw_;
};

}  // namespace lastbit
