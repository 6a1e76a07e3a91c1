# lastbit_add_test(NAME <name> [KERNEL <target or spec>] [CASES <file or folder>...]
#                  [SUITE quick|full] [TIER bound|tight|exact] [PROFILE <name or file>]
#                  [KNOWN_FAILURES <file>] [SHARDS <count>] [ARGS <flag>...])
#
# Relative paths start from the current source folder. Reports and failing cases go to
# lastbit/<test> in the current binary folder.
function(lastbit_add_test)
  cmake_parse_arguments(PARSE_ARGV 0 arg ""
    "NAME;KERNEL;SUITE;TIER;PROFILE;KNOWN_FAILURES;SHARDS" "CASES;ARGS")
  if(DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "lastbit_add_test: unknown arguments: ${arg_UNPARSED_ARGUMENTS}")
  endif()
  list(REMOVE_ITEM arg_KEYWORDS_MISSING_VALUES ARGS)
  if(arg_KEYWORDS_MISSING_VALUES)
    message(FATAL_ERROR "lastbit_add_test: no value follows ${arg_KEYWORDS_MISSING_VALUES}")
  endif()
  if(NOT DEFINED arg_NAME OR NOT (DEFINED arg_KERNEL OR DEFINED arg_CASES))
    message(FATAL_ERROR "lastbit_add_test needs a NAME, and a KERNEL or CASES")
  endif()
  if(NOT DEFINED arg_SHARDS)
    set(arg_SHARDS 1)
  elseif(NOT arg_SHARDS MATCHES "^[1-9][0-9]*$")
    message(FATAL_ERROR "lastbit_add_test: SHARDS is '${arg_SHARDS}', but must be 1 or more")
  endif()

  if(TARGET "${arg_KERNEL}")
    get_target_property(type "${arg_KERNEL}" TYPE)
    if(NOT type MATCHES "^(SHARED|MODULE|UNKNOWN)_LIBRARY$")
      message(FATAL_ERROR "lastbit_add_test: ${arg_KERNEL} must be a SHARED or MODULE library")
    endif()
    set(arg_KERNEL "$<TARGET_FILE:${arg_KERNEL}>")
  endif()
  set(flags "")
  foreach(keyword KERNEL SUITE TIER PROFILE KNOWN_FAILURES)
    if(DEFINED arg_${keyword})
      string(TOLOWER "--${keyword}" flag)
      string(REPLACE "_" "-" flag "${flag}")
      list(APPEND flags "${flag}" "${arg_${keyword}}")
    endif()
  endforeach()

  foreach(shard RANGE 1 ${arg_SHARDS})
    set(test "${arg_NAME}")
    set(own_flags "")
    if(arg_SHARDS GREATER 1)
      string(APPEND test ".${shard}")
      list(APPEND own_flags --shard "${shard}/${arg_SHARDS}")
    endif()
    set(folder "${CMAKE_CURRENT_BINARY_DIR}/lastbit/${test}")
    file(MAKE_DIRECTORY "${folder}")
    if(DEFINED arg_KERNEL)
      list(APPEND own_flags --failures "${folder}")
    endif()
    add_test(NAME "${test}"
      COMMAND lastbit::lastbit verify ${arg_CASES} ${flags} ${own_flags} ${arg_ARGS}
              --json "${folder}/report.json" --junit "${folder}/report.xml"
              --html "${folder}/report.html"
      WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
    set_tests_properties("${test}" PROPERTIES LABELS lastbit)
  endforeach()
endfunction()
