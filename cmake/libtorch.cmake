# The tests, example and benchmark that need LibTorch. Its own CMake package is passed over: that of
# a CUDA build asks for the toolkit and gigabytes of libraries even where only the CPU is used.

if(NOT EXISTS ${O8_TORCH_DIR}/lib/libtorch_cpu.so)
  message(FATAL_ERROR "O8_TORCH_DIR is ${O8_TORCH_DIR}, which has no lib/libtorch_cpu.so")
endif()
enable_language(CXX)

add_library(o8_libtorch INTERFACE)
target_compile_features(o8_libtorch INTERFACE cxx_std_20)
target_include_directories(o8_libtorch SYSTEM INTERFACE
  ${O8_TORCH_DIR}/include ${O8_TORCH_DIR}/include/torch/csrc/api/include)
target_link_libraries(o8_libtorch INTERFACE
  optim8::optim8 ${O8_TORCH_DIR}/lib/libtorch_cpu.so ${O8_TORCH_DIR}/lib/libc10.so)
if(TARGET o8_cuda AND EXISTS ${O8_TORCH_DIR}/lib/libtorch_cuda.so)
  # Nothing calls it: it registers the device when it is loaded.
  target_link_libraries(o8_libtorch INTERFACE
    -Wl,--push-state,--no-as-needed ${O8_TORCH_DIR}/lib/libtorch_cuda.so -Wl,--pop-state)
endif()

# Their time goes to the libraries, and optimizing LibTorch's headers takes long.
target_compile_options(o8_libtorch INTERFACE -O1)

add_subdirectory(examples/torch)
add_subdirectory(bench/torch)
add_custom_target(o8_torch DEPENDS o8_torch_example o8_torch_bench)
if(O8_BUILD_TESTS)
  add_subdirectory(tests/torch)
  add_dependencies(o8_torch o8_torch_tests)
endif()
