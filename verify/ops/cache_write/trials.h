// The input families and faults of the cache write. The fused preprocess shares some.
#pragma once

#include "verify/engine/step.h"

namespace lastbit {

enum class CacheKind { kPlain, kSplit, kNz, kFp8, kDsMla, kMxfp4, kIndexer };
constexpr auto NamesOf(CacheKind) {
  return Names("plain", "split", "nz", "fp8", "fp8_ds_mla", "mxfp4", "fp8_indexer");
}

// Every input of a write of `tokens` rows but the rows: 576 values each, or 128 for the indexer.
// A `page_size` of 0 is the kind's usual one.
Case CacheInputs(Draw& draw, CacheKind kind, int64_t tokens, int64_t page_size = 0);

// Adds the names of those inputs, their settings and the caches after the call.
void AddCacheNames(Step& step);

std::vector<Family> CacheWriteFamilies();
std::vector<SizedFamily> CacheWriteSizes();
std::vector<StepFault> CacheWriteFaults();

// Writes the plain layout, whatever the case states.
Case WritePlainLayout(Planting& at);

}  // namespace lastbit
