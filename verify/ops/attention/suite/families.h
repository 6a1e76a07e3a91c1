// The families of trials. docs/suite.md says what each is for.
#pragma once

#include "verify/ops/attention/suite/planner.h"

namespace lastbit::suite {

// Sizes: lengths, heads, batches, pages, queries.
void AddShapeFamilies(Planner& planner);

// Numbers: score shapes and offsets, sinks, types, precision.
void AddNumberFamilies(Planner& planner);

// Memory and state: strides, top-k lists, call sequences.
void AddMemoryFamilies(Planner& planner);

// Where pages lie: at either end of the cache, and elsewhere from call to call.
void AddPageOrderFamilies(Planner& planner);

// Where splits end: lengths that odd split counts nearly divide, and splits with no visible key.
void AddSplitFamilies(Planner& planner);

// Every pair of levels of every two dimensions, in as few trials as a greedy search finds.
void AddCrossedFamily(Planner& planner);

// Windows, chunks, masks, soft caps, ALiBi and bias, as far as the kernel takes them.
void AddRuleFamilies(Planner& planner);

// The cases of vLLM's tests of sinks on ROCm.
void AddVllmSinkFamily(Planner& planner);

// Widths, groups and KV heads, with decodes and long prefills; cache layouts; fp8 scales and
// outputs.
void AddHeadFamilies(Planner& planner);
// DeepSeek V4's cache format and its second cache.
void AddV4Family(Planner& planner);
// The whole suite of a GPU MODE submission.
void AddSubmissionFamily(Planner& planner);

// Calls that differ in one input at a time. A submission's keep the shapes of `draft`.
void AddRememberedFamily(Planner& planner);
void AddRememberedSubmission(Planner& planner, const Draft& draft, CallMode mode);

// The expensive trials: long rows and far pages.
void AddLargeFamilies(Planner& planner);
// Prefills and batches of production size, which only the CUDA judge can afford.
void AddProductionFamily(Planner& planner);

// All that a kernel of separate keys and values is compiled for.
struct Geometry {
  int width;
  int group;
  int kv_heads;
  int64_t page_size;
  Types types;
};
// Those of `quick`, within what the kernel supports.
std::vector<Geometry> Geometries(const Planner& planner);
void SetGeometry(const Geometry& geometry, Scenario& scenario);

// `count` lengths from `low` to `high`.
std::vector<int64_t> RandomLengths(Random& random, int64_t count, int64_t low, int64_t high);

// "bf16" or "bf16-e4m3fn"
std::string TypesLabel(const Types& types);

// Queries and cache in `query`, if the kernel takes that; else the first types that it takes.
Types TypesPreferring(const Planner& planner, const Format& query);

}  // namespace lastbit::suite
