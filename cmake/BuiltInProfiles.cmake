# Adds the definition of BuiltInProfiles(), made from profiles/*.toml, to `target`.
function(lastbit_embed_profiles target)
  file(GLOB paths CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/profiles/*.toml)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${paths})
  set(entries "")
  foreach(path ${paths})
    cmake_path(GET path STEM LAST_ONLY name)
    file(READ ${path} text)
    string(APPEND entries "      {\"${name}\", R\"toml(${text})toml\"},\n")
  endforeach()
  set(source ${PROJECT_BINARY_DIR}/generated/built_in_profiles.cc)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include "verify/profile/built_in.h"

std::span<const lastbit::BuiltInProfile> lastbit::BuiltInProfiles() {
  static constexpr BuiltInProfile kProfiles[] = {
@entries@  };
  return kProfiles;
}
]])
  target_sources(${target} PRIVATE ${source})
endfunction()
