# A folder's files share most of their headers and templates, so compiling them as one is several
# times quicker. Include after every target has been defined.

# The files that runs spend their time in stay apart, so that they can have options of their own.
file(GLOB LASTBIT_BUSY_SOURCES CONFIGURE_DEPENDS
     numerics/*.cc verify/ops/attention/budget/*.cc)
foreach(name emulator/attention/epilogue emulator/attention/merge emulator/attention/online_softmax
             emulator/attention/operands emulator/attention/problem emulator/attention/row_sum
             emulator/attention/softmax_steps emulator/case/row_source verify/ops/attention/pools
             verify/ops/attention/cpu_judge)
  list(APPEND LASTBIT_BUSY_SOURCES ${PROJECT_SOURCE_DIR}/${name}.cc)
endforeach()

if(NOT LASTBIT_UNITY AND NOT LASTBIT_SANITIZE)
  return()
endif()

get_property(targets GLOBAL PROPERTY LASTBIT_LAYERS)
if(LASTBIT_TESTS)
  list(APPEND targets lastbit_test_helpers numerics_test emulator_test verify_test faults_test)
endif()
foreach(target ${targets})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources EXCLUDE REGEX "/generated/")
  list(REMOVE_ITEM sources ${LASTBIT_BUSY_SOURCES})
  foreach(source IN LISTS sources)
    # As a file for Highway does.
    file(STRINGS ${source} includes_itself REGEX "foreach_target")
    if(NOT includes_itself)
      cmake_path(GET source PARENT_PATH folder)
      cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endforeach()
