// The fields that only one engine or back end derives. They are built on request.
#pragma once

#include <string>
#include <vector>

#include "emulator/metadata/batch.h"

namespace lastbit {

// DeepGEMM's paged indexer deals out a request's keys in runs of this many.
inline constexpr int64_t kScheduledKeys = 256;

// In the order of the op's table. The last three can be checked, but not built.
const std::vector<std::string>& EngineFieldNames();

// Adds those of `batch.engine_fields` that the batch determines. `fields` has the common ones.
void AddEngineFields(const Batch& batch, BatchFields& fields);

}  // namespace lastbit
