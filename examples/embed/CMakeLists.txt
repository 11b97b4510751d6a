find_package(Threads REQUIRED)
add_executable(embed embed.cpp)
target_link_libraries(embed PRIVATE graphopt::abi Threads::Threads ${CMAKE_DL_LIBS})
