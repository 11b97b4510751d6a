add_executable(train_in_c train.c)
target_include_directories(train_in_c PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(train_in_c PRIVATE dlpack::dlpack m ${CMAKE_DL_LIBS})
