#include "support/interrupt.h"

#include <utility>

namespace lastbit {
namespace {

thread_local InterruptFlag current_flag = nullptr;

}  // namespace

InterruptScope::InterruptScope(InterruptFlag flag) : outer_(std::exchange(current_flag, flag)) {}

InterruptScope::~InterruptScope() { current_flag = outer_; }

InterruptFlag CurrentInterruptFlag() { return current_flag; }

void ThrowIfInterrupted() {
  if (current_flag != nullptr && current_flag->load(std::memory_order_relaxed)) throw Interrupted();
}

}  // namespace lastbit
