add_executable(fine_tune fine_tune.cpp)
target_link_libraries(fine_tune PRIVATE graphopt::abi ${CMAKE_DL_LIBS})
