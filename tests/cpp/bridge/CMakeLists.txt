add_executable(bridge_tests bridge_test.cpp custom_ops.cpp schemas_test.cpp)
target_link_libraries(bridge_tests PRIVATE graphopt graphopt_torch Libtorch::cpu Catch2::Catch2WithMain)
add_test(NAME bridge COMMAND bridge_tests)
