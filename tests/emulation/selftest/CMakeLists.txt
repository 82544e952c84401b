find_package(PkgConfig REQUIRED)
pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

add_executable(o8_emulation_tests main.cpp faults.cpp kernels.cpp streams.cpp)
target_link_libraries(o8_emulation_tests PRIVATE o8_cuda_runtime PkgConfig::CHECK Threads::Threads)
add_test(NAME emulation COMMAND o8_emulation_tests)
set_tests_properties(emulation PROPERTIES LABELS emulation)
