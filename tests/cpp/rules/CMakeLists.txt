add_executable(rules_tests backward_test.cpp engine_test.cpp language_test.cpp matcher_test.cpp
                           types_test.cpp rewriting.cpp)
target_include_directories(rules_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(rules_tests PRIVATE graphopt Catch2::Catch2WithMain)
add_test(NAME rules COMMAND rules_tests)
