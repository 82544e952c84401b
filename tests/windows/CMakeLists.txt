target_sources(o8_tests PRIVATE test_files.c test_fma.c)
target_include_directories(o8_tests PRIVATE ${PROJECT_SOURCE_DIR})
o8_add_suites(o8_tests cpu files fma)

# test.sh builds this as MSVC would. Here it gets the project's warnings and lint.
add_library(o8_msvc OBJECT msvc.c)
target_link_libraries(o8_msvc PRIVATE optim8::optim8)
