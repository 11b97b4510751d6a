# Each folder may include only those before it.
set(layers support ir import loops ops targets passes rules codegen driver)
list(TRANSFORM layers APPEND "/*.cpp" OUTPUT_VARIABLE patterns)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${patterns})

add_library(graphopt SHARED ${sources})
add_library(graphopt::graphopt ALIAS graphopt)
target_include_directories(graphopt PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_link_libraries(graphopt PUBLIC dlpack::dlpack
                      PRIVATE fmt::fmt nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
target_compile_options(graphopt PRIVATE -fno-semantic-interposition)
if(GRAPHOPT_FUZZ)
  target_compile_options(graphopt PRIVATE -fsanitize=fuzzer-no-link)
endif()
# g++ sees uninitialized members in every move of a std::variant.
target_compile_options(graphopt PUBLIC $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
set_property(SOURCE driver/compile.cpp APPEND PROPERTY COMPILE_DEFINITIONS
                                                       GRAPHOPT_VERSION="${PROJECT_VERSION}")

# Compiled libraries are built by this compiler, and find oneDNN and OpenMP where this build does.
get_target_property(onednn DNNL::dnnl LOCATION)
cmake_path(GET onednn PARENT_PATH dependency_dir)
set_property(SOURCE codegen/cpu/toolchain.cpp APPEND PROPERTY COMPILE_DEFINITIONS
             GRAPHOPT_DEFAULT_CXX="${CMAKE_CXX_COMPILER}"
             GRAPHOPT_DEPENDENCY_DIR="${dependency_dir}")
add_dependencies(graphopt graphopt_runtime)

file(GLOB embedded CONFIGURE_DEPENDS codegen/cpu/prelude/*.h runtime/kernel_call.h runtime/program.h)
set(embedder ${PROJECT_SOURCE_DIR}/cmake/EmbedHeaders.cmake)
set(embedded_headers ${CMAKE_CURRENT_BINARY_DIR}/embedded_headers.h)
add_custom_command(OUTPUT ${embedded_headers} DEPENDS ${embedded} ${embedder}
                   COMMAND ${CMAKE_COMMAND} -DOUTPUT=${embedded_headers} -P ${embedder}
                   WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
target_sources(graphopt PRIVATE ${embedded_headers})
set_property(SOURCE codegen/cpu/translation_units.cpp APPEND PROPERTY INCLUDE_DIRECTORIES
                                                                      ${CMAKE_CURRENT_BINARY_DIR})
