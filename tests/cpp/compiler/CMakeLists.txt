file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(compiler_tests ${sources})
target_include_directories(compiler_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(compiler_tests PRIVATE graphopt fmt::fmt Catch2::Catch2WithMain)
target_compile_definitions(compiler_tests PRIVATE GRAPHOPT_DOCS="${PROJECT_SOURCE_DIR}/docs")
# The tests do little work themselves, and build several times faster so.
target_compile_options(compiler_tests PRIVATE -O0 -Wno-psabi)
add_dependencies(compiler_tests graphopt_torch)
add_test(NAME compiler COMMAND compiler_tests)
