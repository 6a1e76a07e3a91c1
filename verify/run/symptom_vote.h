// One call often fits several symptoms: with 17 keys in pages of 16, the last key is also the last
// page. The one that fits the most calls is the kernel's.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "verify/engine/symptom.h"

namespace lastbit {

struct SymptomVote {
  Symptom symptom;
  size_t calls = 0;  // That have it.
};

// `symptoms` has a list for each call that was measured. Nothing if all are empty.
std::optional<SymptomVote> Vote(std::span<const std::vector<Symptom>* const> symptoms);

}  // namespace lastbit
