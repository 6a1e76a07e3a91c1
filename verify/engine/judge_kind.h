#pragma once

#include "support/names.h"

namespace lastbit {

// Where the reference and the budget are worked out.
enum class JudgeKind { kCpu, kCuda };
constexpr auto NamesOf(JudgeKind) { return Names("cpu", "cuda"); }

}  // namespace lastbit
