cmake_minimum_required(VERSION 3.25)
project(own_pass LANGUAGES CXX)

find_package(graphopt REQUIRED)
add_executable(own_pass main.cpp)
target_link_libraries(own_pass PRIVATE graphopt::graphopt)
