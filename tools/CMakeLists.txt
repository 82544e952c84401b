add_executable(optim8_cli inspect.c main.c text.c)
set_target_properties(optim8_cli PROPERTIES OUTPUT_NAME optim8)
target_link_libraries(optim8_cli PRIVATE optim8::optim8)
