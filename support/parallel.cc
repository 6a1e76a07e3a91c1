#include "support/parallel.h"

#ifdef __linux__
#include <sched.h>
#endif

#include <algorithm>
#include <atomic>
#include <exception>
#include <mutex>
#include <numeric>
#include <system_error>
#include <thread>
#include <vector>

#include "support/interrupt.h"

namespace lastbit {

int AvailableThreads() {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

void ParallelFor(int64_t count, int threads, const std::function<void(int64_t)>& task) {
  std::atomic<int64_t> next = 0;
  std::mutex mutex;
  int64_t first_failed = count;
  std::exception_ptr failure;
  const InterruptFlag flag = CurrentInterruptFlag();
  const auto work = [&] {
    const InterruptScope scope(flag);
    for (int64_t i = next++; i < count; i = next++) {
      try {
        ThrowIfInterrupted();
        task(i);
      } catch (...) {
        next = count;
        const std::lock_guard lock(mutex);
        if (i < first_failed) {
          first_failed = i;
          failure = std::current_exception();
        }
      }
    }
  };
  {
    std::vector<std::jthread> workers;
    for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i) {
      try {
        workers.emplace_back(work);
      } catch (const std::system_error&) {
        break;  // The system allows no more threads. Those that it gave do the same work.
      }
    }
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

void ForEachTask(std::span<const int64_t> costs, const Execution& execution,
                 const std::function<void(int64_t, int)>& task) {
  // Below this many multiply-accumulates, starting threads inside a task costs more than it saves.
  constexpr int64_t kSmallestShared = int64_t{1} << 25;
  const int64_t total = std::accumulate(costs.begin(), costs.end(), int64_t{0});
  const int64_t largest_alone = std::max(kSmallestShared, total / execution.threads * 3 / 4);

  std::mutex mutex;
  int64_t done = 0;
  const auto run = [&](int64_t i, int threads) {
    task(i, threads);
    if (!execution.progress) return;
    const std::lock_guard lock(mutex);
    done += costs[i];
    execution.progress(total > 0 ? static_cast<double>(done) / static_cast<double>(total) : 1.0);
  };

  std::vector<int64_t> small;
  for (int64_t i = 0; i < std::ssize(costs); ++i) {
    if (costs[i] > largest_alone) {
      run(i, execution.threads);
    } else {
      small.push_back(i);
    }
  }
  ParallelFor(std::ssize(small), execution.threads, [&](int64_t i) { run(small[i], 1); });
}

}  // namespace lastbit
