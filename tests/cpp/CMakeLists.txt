find_package(Catch2 3 REQUIRED)
add_subdirectory(bridge)
add_subdirectory(runtime)
add_subdirectory(rules)
