add_library(graphopt_torch SHARED arguments.cpp bridge.cpp operands.cpp)
target_include_directories(graphopt_torch PUBLIC ${PROJECT_SOURCE_DIR}/src
                                                 ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(graphopt_torch PUBLIC graphopt_abi
                                     PRIVATE Libtorch::cpu nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(graphopt_torch PRIVATE LINKER:--version-script=${exports})
set_target_properties(graphopt_torch PROPERTIES LINK_DEPENDS ${exports})
