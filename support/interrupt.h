// Stopping long work from another thread, for a program that must outlive Ctrl-C.
#pragma once

#include <atomic>

namespace lastbit {

// It is no std::exception, so that nothing takes it for a verdict on the way up.
struct Interrupted {};

using InterruptFlag = const std::atomic<bool>*;

// While it lives, this thread's work stops soon after `flag` is set. ParallelFor hands the flag on
// to its threads.
class InterruptScope {
 public:
  explicit InterruptScope(InterruptFlag flag);
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope();

 private:
  InterruptFlag outer_;
};

// Null outside any scope.
InterruptFlag CurrentInterruptFlag();

void ThrowIfInterrupted();

}  // namespace lastbit
