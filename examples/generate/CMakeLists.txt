add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE graphopt::abi ${CMAKE_DL_LIBS})
