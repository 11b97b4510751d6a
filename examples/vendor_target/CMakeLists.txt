# A project of its own: it sees graphopt's public headers and its library, and nothing else.
cmake_minimum_required(VERSION 3.25)
project(acme LANGUAGES CXX)

find_package(graphopt REQUIRED)
find_path(TORCH_INCLUDE_DIR torch/library.h REQUIRED)
find_library(TORCH_LIBRARY torch_cpu REQUIRED)
find_library(C10_LIBRARY c10 REQUIRED)

add_library(acme_target MODULE target.cpp)
target_link_libraries(acme_target PRIVATE graphopt::graphopt)

add_library(acme_kernels MODULE kernels.cpp)
target_compile_features(acme_kernels PRIVATE cxx_std_20)
target_compile_definitions(acme_kernels PRIVATE NDEBUG)
target_include_directories(acme_kernels PRIVATE ${TORCH_INCLUDE_DIR})
target_link_libraries(acme_kernels PRIVATE ${TORCH_LIBRARY} ${C10_LIBRARY})
