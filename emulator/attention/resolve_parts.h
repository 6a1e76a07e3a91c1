// The steps of ResolveAttention, in the order in which they run.
#pragma once

#include "emulator/attention/resolve.h"
#include "emulator/case/limits.h"

namespace lastbit {

// What later steps need to know of the tensors' shapes.
struct Geometry {
  std::string query_tensor;
  std::string cache_tensor;
  int64_t tokens_per_request = 0;  // If the queries have a batch axis.
  int64_t pages = 0;
  int64_t page_size = 1;
};

void ResolveQueries(const Case& source, AttentionProblem& problem, Geometry& geometry);
void ResolvePagedCache(const Case& source, AttentionProblem& problem, Geometry& geometry);
void ResolveExpandedCache(const Case& source, AttentionProblem& problem, Geometry& geometry);

void ResolvePagedRequests(const Case& source, const Geometry& geometry,
                          const Conventions& conventions, AttentionProblem& problem);
void ResolveContiguousRequests(const Case& source, const Geometry& geometry,
                               AttentionProblem& problem);
void ResolveSplits(const Case& source, AttentionProblem& problem);

// Refuses `tensor`, saying what shape it should have.
[[noreturn]] void RefuseShape(std::string_view name, const Tensor& tensor,
                              std::string_view expected);

}  // namespace lastbit
