cmake_minimum_required(VERSION 3.25)
project(graphopt VERSION 0.1.0 LANGUAGES C CXX)

option(GRAPHOPT_BUILD_TESTS "Build the C++ tests and the examples" OFF)
option(GRAPHOPT_BUILD_PYTHON "Make the build tree usable from Python" OFF)
option(GRAPHOPT_FUZZ "Instrument the compiler for libFuzzer" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The compiler finds the runtime and the bridge beside its own library.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)
include(Dependencies)
include(GraphoptAddLibrary)

add_subdirectory(src)
add_subdirectory(tools)
add_subdirectory(src/runtime)
include(TorchParts)
# It links these into compiled libraries, so whatever uses it needs them built.
add_dependencies(graphopt graphopt_runtime graphopt_torch)

if(GRAPHOPT_BUILD_PYTHON)
  add_subdirectory(python)
endif()
include(Install)

if(GRAPHOPT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/aids)
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
  # Never built here: the target only shows these to clang-tidy.
  add_library(built_elsewhere OBJECT EXCLUDE_FROM_ALL benchmarks/peaks.cpp benchmarks/shipping.cpp
              examples/own_pass/main.cpp examples/vendor_target/kernels.cpp
              examples/vendor_target/target.cpp src/runtime/onednn/absent.cpp)
  target_include_directories(built_elsewhere PRIVATE src)
  target_link_libraries(built_elsewhere PRIVATE graphopt Libtorch::cpu OpenMP::OpenMP_CXX)
endif()
