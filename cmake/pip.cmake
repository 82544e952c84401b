# What `pip install` chooses for someone who may have a driver and no toolkit.

# Sets `result` to the nvcc of NVIDIA's packages in the build's environment, if they are there.
function(o8_find_nvcc_of_pypi result)
  execute_process(COMMAND ${Python_EXECUTABLE} -c [[
from importlib.metadata import distribution
print(distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/nvcc"))]]
    OUTPUT_VARIABLE nvcc OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${nvcc}" PARENT_SCOPE)
endfunction()

# Sets `result` to what builds in a few minutes: machine code for this machine's GPUs, or else for
# the common ones, and PTX for all others. Blackwell's two would double the time.
function(o8_choose_few_architectures result)
  set(${result} 75 80-real 90-real PARENT_SCOPE)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader
                  OUTPUT_VARIABLE gpus RESULT_VARIABLE failed ERROR_QUIET)
  if(failed OR NOT gpus MATCHES "^[0-9]+\\.[0-9], ([0-9]+)")
    return()
  endif()
  if(CMAKE_MATCH_1 LESS 580 AND O8_NVCC_VERSION VERSION_GREATER_EQUAL 13)
    message(FATAL_ERROR
      "This machine's NVIDIA driver is release ${CMAKE_MATCH_1}, and kernels from nvcc "
      "${O8_NVCC_VERSION} need 580. Update the driver, or build a wheel with scripts/wheels, or "
      "name an nvcc of CUDA 12 in CUDACXX. To build for another machine, name its GPUs in "
      "CUDAARCHS. O8_CUDA=OFF builds for the CPU only.")
  endif()

  execute_process(COMMAND ${O8_NVCC} --list-gpu-code OUTPUT_VARIABLE known)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]," capabilities "${gpus}")
  list(TRANSFORM capabilities REPLACE "[.,]" "")
  list(REMOVE_DUPLICATES capabilities)
  set(architectures 75-virtual)
  foreach(capability IN LISTS capabilities)
    if(capability GREATER_EQUAL 75 AND known MATCHES "sm_${capability}\n")
      list(APPEND architectures ${capability}-real)
    endif()
  endforeach()
  set(${result} ${architectures} PARENT_SCOPE)
endfunction()
