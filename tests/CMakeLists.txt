find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(CHECK REQUIRED IMPORTED_TARGET check)

set(cpu_suites
    accuracy arguments clipping conversion devices dither handle histories layout nonfinite
    numbers options precision properties quantize resume rules scaling sharding sizes)
set(cuda_suites ${cpu_suites} streams)

add_library(o8_test_support OBJECT main.c
            support/array.c support/harness.c support/memory.c support/reference.c support/rig.c
            support/scenario.c support/snapshot.c support/variants.c)
target_link_libraries(o8_test_support PUBLIC optim8::optim8 PkgConfig::CHECK Threads::Threads m
                      $<TARGET_NAME_IF_EXISTS:o8_cuda_runtime>)
# The seeded inputs must be the same bits on machines with and without fused multiply-add.
target_compile_options(o8_test_support PUBLIC -ffp-contract=off)

list(TRANSFORM cuda_suites REPLACE ".+" "test_\\0.c" OUTPUT_VARIABLE suite_sources)
add_executable(o8_tests ${suite_sources})
target_link_libraries(o8_tests PRIVATE o8_test_support)

# Further arguments are the suites.
function(o8_add_suites program backend)
  foreach(suite IN LISTS ARGN)
    add_test(NAME ${backend}.${suite} COMMAND ${program} --backend ${backend})
    set_tests_properties(${backend}.${suite} PROPERTIES
                         ENVIRONMENT CK_RUN_SUITE=${suite} LABELS ${backend} SKIP_RETURN_CODE 77)
  endforeach()
endfunction()

foreach(backend cpu cuda)
  o8_add_suites(o8_tests ${backend} ${${backend}_suites})

  # A process on this back end, and another on the CPU, agree bit for bit.
  add_test(NAME ${backend}.two_processes
           COMMAND sh -c "a=$(\"$@\" --backend ${backend}) && b=$(\"$@\") && test \"$a\" = \"$b\""
                   sh ${CMAKE_CROSSCOMPILING_EMULATOR} $<TARGET_FILE:o8_tests> --digest)
  set_tests_properties(${backend}.two_processes PROPERTIES LABELS ${backend} SKIP_RETURN_CODE 77)
endforeach()

add_subdirectory(checkpoint)
if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(cpp)
endif()
