add_executable(import_in_cpp import.cpp)
target_link_libraries(import_in_cpp PRIVATE graphopt::graphopt)
