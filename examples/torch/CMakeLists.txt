add_executable(o8_torch_example main.cpp ../demo/text.cpp)
target_link_libraries(o8_torch_example PRIVATE o8_libtorch)
target_compile_definitions(o8_torch_example PRIVATE O8_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
