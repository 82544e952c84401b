find_package(PkgConfig REQUIRED)
pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

include(../docs/snippets.cmake)

add_executable(o8_torch_tests main.cpp)
o8_doc_snippets(o8_torch_tests PAGE docs/libtorch.md TEST docs.hpp LANGUAGES cpp diff)
target_link_libraries(o8_torch_tests PRIVATE o8_libtorch PkgConfig::CHECK)
target_compile_definitions(o8_torch_tests PRIVATE
                           GOLDEN_FOLDER="${CMAKE_CURRENT_SOURCE_DIR}/golden")
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)

foreach(device cpu cuda)
  add_test(NAME torch.${device} COMMAND o8_torch_tests ${device})
endforeach()
add_test(NAME torch.example COMMAND o8_torch_example --steps 150)
add_test(NAME torch.example_without_text COMMAND o8_torch_example --text /nonexistent)
set_tests_properties(torch.example_without_text PROPERTIES PASS_REGULAR_EXPRESSION "cannot read")
add_test(NAME torch.bench COMMAND o8_torch_bench --parameters 100000 --repeats 1)
set_tests_properties(torch.cpu torch.cuda torch.example torch.example_without_text torch.bench
                     PROPERTIES LABELS torch SKIP_RETURN_CODE 77)
