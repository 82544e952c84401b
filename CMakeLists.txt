cmake_minimum_required(VERSION 3.22)
project(optim8 VERSION 0.1.0 DESCRIPTION "Fused optimizer steps with 8-bit state" LANGUAGES C)

set(O8_CUDA AUTO CACHE STRING "CUDA back end: AUTO (if nvcc is found), ON, OFF, or EMULATED (tests)")
set_property(CACHE O8_CUDA PROPERTY STRINGS AUTO ON OFF EMULATED)
option(O8_BUILD_TESTS "Build the test suites" OFF)
option(O8_BUILD_BENCH "Build the benchmark" OFF)
option(O8_BUILD_EXAMPLES "Build the examples" OFF)
option(O8_BUILD_TOOLS "Build the optim8 command" ${PROJECT_IS_TOP_LEVEL})
option(O8_INSTALL "Add the library to the install rules" ${PROJECT_IS_TOP_LEVEL})
set(O8_TORCH_DIR "" CACHE PATH "A LibTorch folder, for its tests, example and benchmark")
option(O8_WERROR "Treat warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)

add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow>"
                    "$<$<AND:$<COMPILE_LANGUAGE:C,CXX>,$<BOOL:${O8_WERROR}>>:-Werror>")

include(cmake/library.cmake)
include(cmake/cuda.cmake)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/python.cmake)
  # The Python package has no use for the rest, and so needs neither Jansson nor xxHash.
  if(SKBUILD)
    return()
  endif()
endif()

include(cmake/checkpoint.cmake)

if(O8_BUILD_TOOLS)
  add_subdirectory(tools)
endif()
if(O8_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(O8_BUILD_BENCH)
  add_subdirectory(bench)
endif()
if(O8_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(O8_TORCH_DIR)
  include(cmake/libtorch.cmake)
endif()

# The emulated back end is for tests only.
if(NOT O8_CUDA STREQUAL "EMULATED")
  include(cmake/package.cmake)
endif()
