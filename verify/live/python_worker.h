// The source of python/lastbit/_worker, which the build embeds.
#pragma once

#include <span>
#include <string_view>

namespace lastbit {

struct PythonModule {
  std::string_view name;
  std::string_view source;
};

// Each comes before those that import it.
std::span<const PythonModule> PythonWorkerModules();

}  // namespace lastbit
