# Adds the definition of PythonWorkerModules(), made from python/lastbit/_worker, to `target`.
function(lastbit_embed_python_worker target)
  set(entries "")
  foreach(name function buffers kernel serve)  # Each before those that import it.
    set(path ${PROJECT_SOURCE_DIR}/python/lastbit/_worker/${name}.py)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
    file(READ ${path} text)
    string(APPEND entries "      {\"${name}\", R\"python(${text})python\"},\n")
  endforeach()
  set(source ${PROJECT_BINARY_DIR}/generated/python_worker.cc)
  file(CONFIGURE OUTPUT ${source} @ONLY CONTENT [[
#include "verify/live/python_worker.h"

std::span<const lastbit::PythonModule> lastbit::PythonWorkerModules() {
  static constexpr PythonModule kModules[] = {
@entries@  };
  return kModules;
}
]])
  target_sources(${target} PRIVATE ${source})
endfunction()
