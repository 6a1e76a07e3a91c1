// The files of profiles/, compiled in so that the command needs nothing beside it.
#pragma once

#include <span>
#include <string_view>

namespace lastbit {

struct BuiltInProfile {
  std::string_view name;
  std::string_view text;
};

// Sorted by name. cmake/BuiltInProfiles.cmake generates the definition.
std::span<const BuiltInProfile> BuiltInProfiles();

}  // namespace lastbit
