file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(runtime_tests ${sources})
target_link_libraries(runtime_tests PRIVATE graphopt_runtime Catch2::Catch2WithMain)
add_test(NAME runtime COMMAND runtime_tests)
# The tests ask for more threads than there are cores, where spinning ones would crawl.
set_tests_properties(runtime PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
