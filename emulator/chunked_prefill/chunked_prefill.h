// Prefill over a cached context that is too long to expand at once: the new tokens attend to each
// other causally, then to one chunk of the context after another.
#pragma once

#include "emulator/attention/recipe.h"
#include "emulator/attention/resolve.h"
#include "emulator/merge/merge_states.h"
#include "support/parallel.h"

namespace lastbit {

struct ChunkedProblem {
  AttentionProblem whole;  // A request's keys are its context, then its new tokens.
  int64_t chunk_length = 1;
  int64_t chunks = 0;  // Of the longest context. Other requests get empty ones.

  // Pass 0 is over the new tokens, and pass i over chunk i - 1.
  AttentionProblem Pass(int64_t index) const;
};

ChunkedProblem ResolveChunked(const Case& source, const Conventions& conventions);

// An empty row's LSE is -inf, whatever the recipe says: a merge would take 0 for a real one.
AttentionOutputs ReplayPass(const AttentionProblem& pass, Recipe recipe,
                            const Execution& execution);

// Merges the next pass into `running`, whose output is rounded again.
AttentionOutputs MergePass(const ChunkedProblem& problem, AttentionOutputs running,
                           AttentionOutputs pass);

AttentionOutputs ReplayChunked(const ChunkedProblem& problem, const Recipe& recipe,
                               const Execution& execution);

}  // namespace lastbit
