// From the states of a row's splits to its output and LSE: division, merge, sink and rounding.
#pragma once

#include <span>

#include "emulator/attention/online_softmax.h"

namespace lastbit {

// Fills `out` for the row in `lane` of the states, and returns its LSE in the problem's convention.
float FinishRow(const ReplaySetting& setting, std::span<const SplitState> states, int lane,
                int head, std::span<float> out);

}  // namespace lastbit
