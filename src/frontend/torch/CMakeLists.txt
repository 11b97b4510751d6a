file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(graphopt_readers MODULE ${sources})
target_include_directories(graphopt_readers PRIVATE ${PROJECT_SOURCE_DIR}/src)
# libtorch's headers may bring another version of fmt than the library that is installed.
target_link_libraries(graphopt_readers PRIVATE graphopt Libtorch::cpu fmt::fmt-header-only
                                               nlohmann_json::nlohmann_json)
target_link_options(graphopt_readers PRIVATE LINKER:--no-undefined)
# Reading takes no time beside loading libtorch, and this halves the time to build.
target_compile_options(graphopt_readers PRIVATE -Og)
