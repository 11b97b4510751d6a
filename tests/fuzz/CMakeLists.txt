# Only scripts/sanitize builds it, with clang.
add_executable(fuzz_readers EXCLUDE_FROM_ALL readers.cpp)
target_link_libraries(fuzz_readers PRIVATE graphopt)
target_link_options(fuzz_readers PRIVATE -fsanitize=fuzzer)
