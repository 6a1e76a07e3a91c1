cmake_minimum_required(VERSION 3.22)
project(lastbit VERSION 0.1.0 LANGUAGES CXX)

option(LASTBIT_TESTS "Build the tests" ON)
option(LASTBIT_UNITY "Compile each folder as one file: quicker from scratch, slower after an edit" ON)
set(LASTBIT_SANITIZE "" CACHE STRING "Build with sanitizers: address (with undefined) or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()

find_package(Threads REQUIRED)
include(cmake/BuiltInProfiles.cmake)
include(cmake/CudaJudge.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Layers.cmake)
include(cmake/PythonWorker.cmake)

add_library(lastbit_settings INTERFACE)
# Every rounding is written out, so the compiler may neither fuse nor reorder.
target_compile_options(lastbit_settings INTERFACE
  -ffp-contract=off -fno-fast-math -fno-math-errno -fno-trapping-math -fopenmp-simd -Wall -Wextra)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 sees overlapping copies in std::string that cannot happen.
  target_compile_options(lastbit_settings INTERFACE -Wno-restrict)
endif()
target_link_libraries(lastbit_settings INTERFACE lastbit::fmt Threads::Threads ${CMAKE_DL_LIBS})

# A layer can include only itself and the layers that it links.
lastbit_add_layer(support PUBLIC lastbit_settings PRIVATE lastbit::rapidjson)
lastbit_add_layer(numerics PUBLIC lastbit_support PRIVATE lastbit::highway)
lastbit_add_layer(emulator PUBLIC lastbit_numerics PRIVATE lastbit::highway lastbit::json)
lastbit_add_layer(verify/profile PUBLIC lastbit_emulator PRIVATE lastbit::toml)
lastbit_add_layer(verify/engine PUBLIC lastbit_profile)
lastbit_add_layer(verify/ops PUBLIC lastbit_engine PRIVATE lastbit::eigen lastbit::highway lastbit::json)
lastbit_add_layer(verify/run PUBLIC lastbit_ops lastbit_kernel_interface PRIVATE lastbit::json)
lastbit_add_layer(verify/identify PUBLIC lastbit_engine)
lastbit_add_layer(verify/report PUBLIC lastbit_engine PRIVATE lastbit::json lastbit::toml)
lastbit_add_layer(verify/hardware PUBLIC lastbit_emulator lastbit_kernel_interface)
lastbit_add_layer(verify/api PUBLIC lastbit_run lastbit_identify lastbit_report)
lastbit_add_layer(cli PUBLIC lastbit_api lastbit_hardware)
lastbit_embed_profiles(lastbit_profile)
lastbit_embed_cuda_judge(lastbit_ops)
lastbit_embed_python_worker(lastbit_run)

add_executable(lastbit cli/main.cc)
target_compile_definitions(lastbit PRIVATE LASTBIT_VERSION="${PROJECT_VERSION}")
target_compile_options(lastbit PRIVATE -O1)  # Only argument parsing.
target_link_libraries(lastbit PRIVATE lastbit_cli lastbit::cli11)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # So that the command can be copied to a GPU machine that has nothing but a C library.
  target_link_options(lastbit PRIVATE -static-libstdc++ -static-libgcc)
endif()

include(cmake/Package.cmake)

include(cmake/PythonExtension.cmake)
add_subdirectory(kernels)

if(LASTBIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/Unity.cmake)
include(cmake/Sanitizers.cmake)
