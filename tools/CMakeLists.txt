add_executable(graphopt_cli main.cpp)
target_include_directories(graphopt_cli PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(graphopt_cli PRIVATE graphopt CLI11::CLI11 fmt::fmt)
set_target_properties(graphopt_cli PROPERTIES OUTPUT_NAME graphopt)
