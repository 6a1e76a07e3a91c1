// Running the engine with the GIL released, and so that Ctrl-C stops it.
#pragma once

#include <pybind11/pybind11.h>

#include <cfenv>
#include <chrono>
#include <future>

#include "support/interrupt.h"

namespace lastbit {

// `work` runs in a thread of its own and must not touch Python. This thread wakes now and then to
// run signal handlers; if one raises, the work is stopped and waited for.
template <typename Work>
auto Interruptibly(const Work& work) {
  std::atomic<bool> interrupted = false;
  auto outcome = std::async(std::launch::async, [&] {
    std::fesetenv(FE_DFL_ENV);  // torch.set_flush_denormal must not change a result.
    const InterruptScope scope(&interrupted);
    return work();
  });
  const auto is_done = [&] {
    const pybind11::gil_scoped_release released;
    return outcome.wait_for(std::chrono::milliseconds(20)) == std::future_status::ready;
  };
  while (!is_done()) {
    if (PyErr_CheckSignals() == 0) continue;
    interrupted = true;
    while (!is_done()) {
    }
    throw pybind11::error_already_set();
  }
  return outcome.get();
}

}  // namespace lastbit
