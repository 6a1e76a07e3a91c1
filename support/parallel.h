// Threads. Work is always cut the same way, so the thread count never changes a result.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace lastbit {

class Gpu;

// How long work is run and watched.
struct Execution {
  int threads = 1;
  // Told the share of the work that is done, from one thread at a time. May throw, to cancel.
  std::function<void(double)> progress = {};
  const Gpu* gpu = nullptr;  // If given, it judges what the CUDA judge can.

  Execution Unwatched() const { return {threads, {}, gpu}; }
};

// The processors that this process may use.
int AvailableThreads();

// Calls `task(i)` for every i below `count`. If tasks throw, the lowest one's exception is
// rethrown.
void ParallelFor(int64_t count, int threads, const std::function<void(int64_t)>& task);

// Calls `task(i, threads)` for every entry of `costs`. Small tasks run side by side with one thread
// each; a task too large to balance that way runs alone, and is given every thread.
void ForEachTask(std::span<const int64_t> costs, const Execution& execution,
                 const std::function<void(int64_t, int)>& task);

}  // namespace lastbit
