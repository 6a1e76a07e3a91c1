// The pairings of types that the HIP kernel takes.
#pragma once

#include "hip/decode.h"
#include "mla/backend.h"

namespace lastbit::kernels::hip {

inline constexpr backend::Path kPaths[] = {{"bf16", "bf16", "lastbit-hip-bf16"},
                                           {"bf16", "e4m3fnuz", "lastbit-hip-fp8kv"}};

// Calls `launch` with an object of the problem's cache type.
template <class Launch>
void WithCache(const Problem& problem, Launch launch) {
  if (problem.query_storage == Storage::kBf16) {
    if (problem.cache_storage == Storage::kBf16) return launch(Bf16Cache{});
    if (problem.cache_storage == Storage::kE4m3Fnuz) return launch(FnuzCache{});
  }
  throw Unsupported("queries must be bf16, and the cache bf16 or e4m3fnuz");
}

}  // namespace lastbit::kernels::hip
