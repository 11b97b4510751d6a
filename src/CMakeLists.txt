# Each folder may include only those before it.
set(layers support ir import loops ops passes codegen driver)
list(TRANSFORM layers APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})

add_library(graphopt SHARED ${sources})
add_library(graphopt::graphopt ALIAS graphopt)
target_include_directories(graphopt PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_link_libraries(graphopt PUBLIC dlpack::dlpack
                      PRIVATE fmt::fmt nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_compile_options(graphopt PRIVATE -fno-semantic-interposition)
# g++ sees uninitialized members in every move of a std::variant.
target_compile_options(graphopt PUBLIC $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
set_property(SOURCE driver/compile.cpp APPEND PROPERTY COMPILE_DEFINITIONS
                                                       GRAPHOPT_VERSION="${PROJECT_VERSION}")
