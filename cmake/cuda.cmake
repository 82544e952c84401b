# The CUDA back end, for a real device or for the tests' host emulation. Either way, the target
# o8_cuda_runtime gives programs the runtime's API.

set(o8_cuda_sources apply backend convert decide f64 measure)
list(TRANSFORM o8_cuda_sources REPLACE "(.+)" "kernels/cuda/\\1.cu")
set(o8_oldest_cuda 12.1) # for kernel arguments over 4 KB

# Sets `result` to the architectures that the user chose, or else to the default ones. Those stay out
# of CMAKE_CUDA_ARCHITECTURES, which a parent project shares, and which CMake fills by itself.
macro(o8_enable_cuda result)
  if(DEFINED CMAKE_CUDA_ARCHITECTURES OR DEFINED ENV{CUDAARCHS})
    enable_language(CUDA)
  else()
    enable_language(CUDA)
    set(O8_UNCHOSEN_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}" CACHE INTERNAL "What CMake filled in")
  endif()
  set(${result} ${CMAKE_CUDA_ARCHITECTURES})
  if(CMAKE_CUDA_ARCHITECTURES STREQUAL "${O8_UNCHOSEN_ARCHITECTURES}")
    # Machine code also runs on later chips of its major version, and the PTX on all the others.
    set(${result} 75-real 80-real 90)
    if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND ${result} 100-real 120-real)
    endif()
  endif()
  message(STATUS "optim8: CUDA architectures ${${result}}")
endmacro()

# Joins the kernels and the static CUDA runtime into one object, whose only global symbols are ours.
# A program then links without the toolkit, and may have another CUDA runtime of its own.
function(o8_add_sealed_cuda_object)
  set(sealed ${PROJECT_BINARY_DIR}/o8_cuda$<CONFIG>.o)
  add_custom_command(OUTPUT ${sealed}
    COMMAND ${CMAKE_LINKER} -r --force-group-allocation -o ${sealed}
            $<TARGET_OBJECTS:o8_cuda> $<TARGET_FILE:CUDA::cudart_static>
    COMMAND ${CMAKE_OBJCOPY} --wildcard --keep-global-symbol=o8_* ${sealed}
    DEPENDS o8_cuda $<TARGET_OBJECTS:o8_cuda>
    COMMAND_EXPAND_LISTS VERBATIM)
  target_sources(optim8 PRIVATE ${sealed})
  target_link_libraries(optim8 PRIVATE pthread dl rt)
endfunction()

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
  o8_enable_cuda(o8_architectures)

  add_library(o8_cuda_runtime INTERFACE)
  target_link_libraries(o8_cuda_runtime INTERFACE CUDA::cudart_static)
  target_compile_definitions(o8_cuda_runtime INTERFACE O8_HAVE_CUDA)

  add_library(o8_cuda_driver STATIC EXCLUDE_FROM_ALL common/cuda_driver.c)
  target_include_directories(o8_cuda_driver PUBLIC ${PROJECT_SOURCE_DIR})
  target_include_directories(o8_cuda_driver SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(o8_cuda_driver PUBLIC O8_HAVE_CUDA)
  target_link_libraries(o8_cuda_driver PUBLIC pthread dl)

  add_library(o8_cuda OBJECT ${o8_cuda_sources})
  target_include_directories(o8_cuda PRIVATE kernels/cuda/device)
  # Without exceptions and guarded statics, a C program needs no C++ runtime for these objects.
  target_compile_options(o8_cuda PRIVATE
    --fmad=false --ftz=false --prec-div=true --prec-sqrt=true --threads=0
    -Xcompiler=-fno-exceptions,-fno-threadsafe-statics
    $<$<BOOL:${O8_WERROR}>:--Werror=all-warnings>)
  if(NOT CMAKE_CUDA_HOST_COMPILER MATCHES clang)
    # objcopy cannot make GCC's unique symbols local.
    target_compile_options(o8_cuda PRIVATE -Xcompiler=-fno-gnu-unique)
  endif()
  set_target_properties(o8_cuda PROPERTIES CUDA_ARCHITECTURES "${o8_architectures}")
  o8_add_sealed_cuda_object()
elseif(o8_cuda_mode STREQUAL "EMULATED")
  enable_language(CXX)
  add_subdirectory(tests/emulation)
  add_library(o8_cuda OBJECT ${o8_cuda_sources})
  set_source_files_properties(${o8_cuda_sources} PROPERTIES LANGUAGE CXX)
  target_compile_options(o8_cuda PRIVATE -fno-strict-aliasing)
  target_link_libraries(o8_cuda PRIVATE o8_cuda_runtime)
  target_sources(optim8 PRIVATE $<TARGET_OBJECTS:o8_cuda>)
  target_link_libraries(optim8 PRIVATE o8_cuda_runtime)
endif()

if(TARGET o8_cuda)
  o8_configure_part(o8_cuda)
  target_compile_definitions(o8_core PRIVATE O8_HAVE_CUDA)
endif()
