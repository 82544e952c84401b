# The CUDA back end, for a real device or for the tests' host emulation. Either way, the target
# o8_cuda_runtime gives programs the runtime's API.

set(o8_cuda_sources apply backend convert decide f64 measure)
list(TRANSFORM o8_cuda_sources REPLACE "(.+)" "kernels/cuda/\\1.cu")
set(o8_oldest_cuda 12.1) # for kernel arguments over 4 KB

if(NOT O8_CUDA MATCHES "^(AUTO|ON|OFF|EMULATED)$")
  message(FATAL_ERROR "O8_CUDA is ${O8_CUDA}, and must be AUTO, ON, OFF or EMULATED")
endif()

set(o8_cuda_mode ${O8_CUDA})
if(O8_CUDA STREQUAL "AUTO")
  find_package(CUDAToolkit QUIET)
  if(CUDAToolkit_NVCC_EXECUTABLE AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL o8_oldest_cuda)
    set(o8_cuda_mode ON)
  else()
    set(o8_cuda_mode OFF)
    message(STATUS "optim8: no nvcc ${o8_oldest_cuda} or later was found; building for the CPU only")
  endif()
endif()

if(o8_cuda_mode STREQUAL "ON")
  find_package(CUDAToolkit ${o8_oldest_cuda} REQUIRED)
  if(NOT DEFINED CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  # Machine code also runs on later chips of its major version, and the PTX on all the others.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(o8_architectures 75-real 80-real 90)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND o8_architectures 100-real 120-real)
    endif()
    set(CMAKE_CUDA_ARCHITECTURES "${o8_architectures}" CACHE STRING "CUDA architectures")
  endif()
  enable_language(CUDA)

  add_library(o8_cuda_runtime INTERFACE)
  target_link_libraries(o8_cuda_runtime INTERFACE CUDA::cudart_static)
  target_compile_definitions(o8_cuda_runtime INTERFACE O8_HAVE_CUDA)

  add_library(o8_cuda OBJECT ${o8_cuda_sources})
  target_include_directories(o8_cuda PRIVATE kernels/cuda/device)
  # Without exceptions and guarded statics, a C program needs no C++ runtime for these objects.
  target_compile_options(o8_cuda PRIVATE
    --fmad=false --ftz=false --prec-div=true --prec-sqrt=true --threads=0
    -Xcompiler=-fno-exceptions,-fno-threadsafe-statics
    $<$<BOOL:${O8_WERROR}>:--Werror=all-warnings>)
  target_link_libraries(optim8 PRIVATE CUDA::cudart_static)
elseif(o8_cuda_mode STREQUAL "EMULATED")
  enable_language(CXX)
  add_subdirectory(tests/emulation)
  add_library(o8_cuda OBJECT ${o8_cuda_sources})
  set_source_files_properties(${o8_cuda_sources} PROPERTIES LANGUAGE CXX)
  target_compile_options(o8_cuda PRIVATE -fno-strict-aliasing)
  target_link_libraries(o8_cuda PRIVATE o8_cuda_runtime)
  target_link_libraries(optim8 PRIVATE o8_cuda_runtime)
endif()

if(TARGET o8_cuda)
  o8_configure_part(o8_cuda)
  target_sources(optim8 PRIVATE $<TARGET_OBJECTS:o8_cuda>)
  target_compile_definitions(optim8 PRIVATE O8_HAVE_CUDA)
endif()
