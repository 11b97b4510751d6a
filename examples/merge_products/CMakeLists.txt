add_library(merge_products MODULE merge_products.cpp)
target_link_libraries(merge_products PRIVATE graphopt::graphopt)
