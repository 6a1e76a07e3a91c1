# The builds of scripts/sanitize, for Clang. Include after every target has been defined.
# Optimising instrumented code is slow, so only the files that tests spend their time in get it.

set(LASTBIT_SANITIZE "" CACHE STRING "Build with sanitizers: address (with undefined) or thread")
if(NOT LASTBIT_SANITIZE)
  return()
endif()

if(LASTBIT_SANITIZE STREQUAL "address")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  # The counters guide the fuzzers, and cost the tests little.
  set(checks -fsanitize-coverage=inline-8bit-counters,pc-table -D_GLIBCXX_ASSERTIONS)
  # AddressSanitizer reports what these would, once the pointer is used.
  list(APPEND checks -fno-sanitize=null,object-size,pointer-overflow,vptr)
elseif(LASTBIT_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
  set(checks "")
else()
  message(FATAL_ERROR "LASTBIT_SANITIZE is '${LASTBIT_SANITIZE}', but must be address or thread")
endif()
# The ordinary build reports warnings.
target_compile_options(lastbit_settings INTERFACE -O0 -w ${sanitizers} ${checks})
target_link_options(lastbit_settings INTERFACE ${sanitizers})

file(GLOB busy CONFIGURE_DEPENDS numerics/*.cc verify/attention/budget/*.cc)
foreach(name emulator/attention/epilogue emulator/attention/merge emulator/attention/online_softmax
             emulator/attention/operands emulator/attention/problem emulator/attention/row_sum
             emulator/attention/softmax_steps emulator/case/row_source verify/attention/judge)
  list(APPEND busy ${PROJECT_SOURCE_DIR}/${name}.cc)
endforeach()
set_source_files_properties(${busy} PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)

set(headers <algorithm> <array> <bit> <cmath> <functional> <map> <memory> <numeric> <optional> <set>
            <span> <stdexcept> <string> <variant> <vector> <fmt/core.h>)
foreach(target lastbit_emulator lastbit_verify)
  target_precompile_headers(${target} PRIVATE ${headers})
endforeach()
foreach(target verify_test faults_test)
  target_precompile_headers(${target} PRIVATE ${headers} <gtest/gtest.h>)
endforeach()

# A folder's files share most of their headers and templates, so they are compiled as one. CMake
# leaves out the busy ones, which have options of their own. A file for Highway includes itself.
foreach(target lastbit_support lastbit_emulator lastbit_verify numerics_test emulator_test
               verify_test faults_test)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "/generated/")
  foreach(source IN LISTS sources)
    file(STRINGS ${source} includes_itself REGEX "foreach_target")
    if(NOT includes_itself)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endforeach()
