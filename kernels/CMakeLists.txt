enable_language(C)

# The only thing that kernels share with the rest of the project.
add_library(lastbit_kernel_interface INTERFACE)
target_include_directories(lastbit_kernel_interface INTERFACE include)

add_library(lastbit_example MODULE example/example_kernel.c)
target_link_libraries(lastbit_example PRIVATE lastbit_kernel_interface m)

# The host side of the CUDA and HIP libraries.
add_library(lastbit_mla_host OBJECT mla/arguments.cc mla/entry.cc mla/plan.cc)
target_include_directories(lastbit_mla_host PUBLIC . include)
target_compile_options(lastbit_mla_host PRIVATE -Wall -Wextra)

# AUTO builds a GPU library if its toolkit works. A wheel has to work without one.
set(default AUTO)
if(SKBUILD)
  set(default OFF)
endif()
set(LASTBIT_CUDA ${default} CACHE STRING "Build the CUDA kernels: AUTO, ON or OFF")
set(LASTBIT_HIP ${default} CACHE STRING "Build the HIP kernels: AUTO, ON or OFF")

function(lastbit_skip_toolkit option reason)
  if(${option} STREQUAL "AUTO")
    message(STATUS "Not building the kernels of ${option}: ${reason}")
  else()
    message(FATAL_ERROR "${option} is ${${option}}, but ${reason}")
  endif()
endfunction()

if(LASTBIT_CUDA)
  add_subdirectory(cuda)
endif()
if(LASTBIT_HIP)
  add_subdirectory(hip)
endif()
