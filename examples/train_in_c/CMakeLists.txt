add_executable(train_in_c train.c)
target_link_libraries(train_in_c PRIVATE graphopt::abi m ${CMAKE_DL_LIBS})
