# find_package(lastbit) defines:
#   lastbit::lastbit    the command
#   lastbit::kernel     the C header, lastbit/kernel.h
#   lastbit_add_test()  a CTest test that verifies a kernel

get_filename_component(_lastbit_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT EXISTS "${_lastbit_prefix}/bin/lastbit")
  set(lastbit_FOUND FALSE)
  set(lastbit_NOT_FOUND_MESSAGE "${_lastbit_prefix}/bin/lastbit is missing: install lastbit again")
elseif(NOT TARGET lastbit::lastbit)
  add_executable(lastbit::lastbit IMPORTED)
  set_target_properties(lastbit::lastbit PROPERTIES
    IMPORTED_LOCATION "${_lastbit_prefix}/bin/lastbit")
  add_library(lastbit::kernel INTERFACE IMPORTED)
  set_target_properties(lastbit::kernel PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_lastbit_prefix}/include")
endif()
unset(_lastbit_prefix)

include("${CMAKE_CURRENT_LIST_DIR}/lastbitAddTest.cmake")
