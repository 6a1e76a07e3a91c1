// Where tests find captures and hardware vectors, and other things that all tests use.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "emulator/case/case.h"

namespace lastbit::test {

// The case files whose names start with `prefix`: those in this repository, and those of the
// larger collection in LASTBIT_COLLECTION or ../shared, if that is present. Says so if it is not.
std::vector<std::string> Captures(std::string_view prefix = "");
std::vector<std::string> Vectors(std::string_view prefix = "");

// The same for outputs of paged GQA and DeepSeek V4 kernels, which have no recipe.
std::vector<std::string> VariantCaptures(std::string_view prefix = "");

// Those, the captures from the field, and the small ones that pin down recipes.
std::vector<std::string> RecipeCaptures(std::string_view prefix);

// A capture in this repository, by its stem.
Case BundledCapture(std::string_view stem);

// Runs `body` once on each SIMD target that this processor has.
void ForEachSimdTarget(const std::function<void()>& body);

// Equal bits, except that any NaN equals any other.
bool SameFloat(float a, float b);

// The message of the InputError that `body` throws, or "" if it throws none.
std::string RefusalOf(const std::function<void()>& body);

// The number in that environment variable, if it is set.
int64_t Setting(const char* name, int64_t otherwise);

}  // namespace lastbit::test
