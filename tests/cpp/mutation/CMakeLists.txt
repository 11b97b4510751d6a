# Loaded by tests/python/test_mutation.py.
add_library(in_place_op MODULE in_place_op.cpp)
target_link_libraries(in_place_op PRIVATE Libtorch::cpu)
target_compile_options(in_place_op PRIVATE -O0)
