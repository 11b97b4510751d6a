# The programs and libraries that the Python tests run, which they look for beside the graphopt
# command. As a project of its own, this builds them for an installed graphopt.
cmake_minimum_required(VERSION 3.25)
project(graphopt_test_aids LANGUAGES C CXX)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_INSTALL_PREFIX}/bin)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_INSTALL_PREFIX}/lib)
  list(APPEND CMAKE_MODULE_PATH ${root}/cmake)
  find_package(graphopt REQUIRED)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  find_package(Libtorch REQUIRED)
  add_library(graphopt_torch INTERFACE)
  target_include_directories(graphopt_torch INTERFACE ${root}/src)
  target_link_libraries(graphopt_torch INTERFACE graphopt::abi ${graphopt_DIR}/../../libgraphopt_torch.so)
endif()

foreach(example embed fine_tune generate import_in_cpp merge_products train_in_c)
  add_subdirectory(${root}/examples/${example} ${example})
endforeach()
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_subdirectory(${root}/tests/cuda/emulation emulation)
endif()

add_library(test_plugin MODULE plugin.cpp)
target_link_libraries(test_plugin PRIVATE graphopt::graphopt Libtorch::cpu)

add_library(in_place_op MODULE in_place_op.cpp)
target_link_libraries(in_place_op PRIVATE Libtorch::cpu)
target_compile_options(in_place_op PRIVATE -O0)

add_executable(drive_instances drive_instances.cpp)
target_link_libraries(drive_instances PRIVATE graphopt::abi ${CMAKE_DL_LIBS})
