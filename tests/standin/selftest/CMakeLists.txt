add_executable(o8_standin_tests main.cpp arithmetic.cpp driver.cpp faults.cpp kernels.cpp streams.cpp)
o8_embed_kernels(o8_standin_tests samples.cu ARCHITECTURES 75-virtual 90)
target_include_directories(o8_standin_tests PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(o8_standin_tests SYSTEM PRIVATE ${O8_CUDA_INCLUDE_DIR})
target_compile_options(o8_standin_tests PRIVATE -ffp-contract=off)
target_link_libraries(o8_standin_tests PRIVATE o8_standin PkgConfig::CHECK Threads::Threads)

# The same kernels in the fatbins of nvcc's other ways to compress.
set(modes --no-compress)
if(O8_NVCC_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND modes --compress-mode=speed --compress-mode=size)
endif()
o8_nvcc_host_flags(host_flags)
set(fatbins "")
foreach(mode IN LISTS modes)
  string(MAKE_C_IDENTIFIER ${mode} name)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
  add_custom_command(OUTPUT ${fatbin} DEPENDS samples.cu samples.hpp VERBATIM
    COMMAND ${O8_NVCC} ${host_flags} --options-file ${PROJECT_SOURCE_DIR}/kernels/cuda/nvcc.options
            -arch=compute_75 ${mode} -fatbin ${CMAKE_CURRENT_SOURCE_DIR}/samples.cu -o ${fatbin})
  target_sources(o8_standin_tests PRIVATE ${fatbin})
  string(APPEND fatbins "\"${fatbin}\",")
endforeach()
target_compile_definitions(o8_standin_tests PRIVATE OTHER_FATBINS=${fatbins})

add_test(NAME standin.selftest COMMAND o8_standin_tests)
o8_run_on_standin(standin.selftest)
