add_executable(o8_torch_bench main.cpp)
target_link_libraries(o8_torch_bench PRIVATE o8_libtorch)
