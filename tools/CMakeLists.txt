file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(graphopt_cli ${sources})
add_executable(graphopt::cli ALIAS graphopt_cli)
target_include_directories(graphopt_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(graphopt_cli PRIVATE graphopt CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
# As one unit, the option parser is compiled once.
set_target_properties(graphopt_cli PROPERTIES OUTPUT_NAME graphopt EXPORT_NAME cli UNITY_BUILD ON)
