cmake_minimum_required(VERSION 3.25)
project(pin_in_ci LANGUAGES C)

find_package(graphopt REQUIRED)
graphopt_add_library(mlp INPUT ${CMAKE_BINARY_DIR}/mlp.json RULES gelu.rules
                     OPTIONS --arch portable --no-fallback --expect tanh_gelu=4
                             --budget kernels=30 --budget arena_bytes=1MB --report ${CMAKE_BINARY_DIR}/mlp.html)
