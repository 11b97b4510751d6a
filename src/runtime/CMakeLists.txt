# Linked statically into each compiled library, which therefore outlives this release.
file(GLOB sources CONFIGURE_DEPENDS *.cpp *.h)
add_library(graphopt_runtime STATIC ${sources})
target_include_directories(graphopt_runtime PUBLIC ${PROJECT_SOURCE_DIR}/src
                                                   ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(graphopt_runtime PUBLIC dlpack::dlpack OpenMP::OpenMP_CXX DNNL::dnnl)
set_target_properties(graphopt_runtime PROPERTIES CXX_VISIBILITY_PRESET hidden LINKER_LANGUAGE CXX)
