add_executable(o8_minimal minimal.c)
target_link_libraries(o8_minimal PRIVATE optim8::optim8)

enable_language(CXX)
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(OPENBLAS REQUIRED IMPORTED_TARGET openblas)

add_library(o8_demo_model OBJECT demo/model.cpp demo/parameter.cpp)
target_link_libraries(o8_demo_model PUBLIC optim8::optim8 PkgConfig::OPENBLAS)
# Lets the compiler vectorise the fp16 conversions' selects. It changes no result.
target_compile_options(o8_demo_model PRIVATE -fno-trapping-math)

add_executable(o8_demo demo/main.cpp demo/settings.cpp demo/text.cpp demo/trainer.cpp)
target_link_libraries(o8_demo PRIVATE o8_demo_model Threads::Threads)
target_compile_definitions(o8_demo PRIVATE O8_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
if(TARGET o8_cuda_driver)
  target_sources(o8_demo PRIVATE demo/device_cuda.cpp)
  target_link_libraries(o8_demo PRIVATE o8_cuda_driver)
endif()

if(O8_BUILD_TESTS)
  add_executable(o8_demo_model_test tests/model_test.cpp)
  target_link_libraries(o8_demo_model_test PRIVATE o8_demo_model)

  add_test(NAME example_minimal COMMAND o8_minimal)
  add_test(NAME demo_model COMMAND o8_demo_model_test)
  set_tests_properties(example_minimal demo_model PROPERTIES LABELS examples)
  foreach(check learns fp16 options line_endings bad_input no_gpu)
    add_test(NAME demo_${check}
             COMMAND bash ${CMAKE_CURRENT_SOURCE_DIR}/tests/demo_test.sh $<TARGET_FILE:o8_demo> ${check})
    set_tests_properties(demo_${check} PROPERTIES LABELS examples)
  endforeach()
endif()
