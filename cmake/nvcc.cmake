# Compiling kernels. nvcc only makes fatbins, so CMake's CUDA language stays off, and with it the
# need for a CUDA runtime. Its usual variables are still obeyed.

# Sets O8_NVCC, O8_NVCC_VERSION (0 if there is no nvcc) and O8_CUDA_INCLUDE_DIR. `names` may be empty.
function(o8_find_nvcc names)
  set(O8_NVCC_VERSION 0 PARENT_SCOPE)
  if(NOT names)
    set(names nvcc)
  endif()
  find_program(o8_found_nvcc NAMES ${names} NO_CACHE
    HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT PATHS ENV CUDA_PATH /usr/local/cuda
    PATH_SUFFIXES bin)
  if(NOT o8_found_nvcc)
    return()
  endif()
  execute_process(COMMAND ${o8_found_nvcc} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+\\.[0-9]+)")
    return()
  endif()
  set(O8_NVCC ${o8_found_nvcc} PARENT_SCOPE)
  set(O8_NVCC_VERSION ${CMAKE_MATCH_1} PARENT_SCOPE)

  # Each way to install nvcc puts its headers somewhere else, so it is asked.
  o8_nvcc_host_flags(host_flags)
  execute_process(COMMAND ${o8_found_nvcc} ${host_flags} --dryrun -E -x cu none
                  OUTPUT_QUIET ERROR_VARIABLE steps)
  string(REGEX MATCH " INCLUDES=\"-I([^\"]+)\"" _ "${steps}")
  find_path(o8_found_headers cuda.h HINTS ${CMAKE_MATCH_1} NO_CMAKE_PATH NO_CACHE REQUIRED)
  set(O8_CUDA_INCLUDE_DIR ${o8_found_headers} PARENT_SCOPE)
endfunction()

function(o8_nvcc_host_flags result)
  separate_arguments(flags UNIX_COMMAND "${CMAKE_CUDA_FLAGS}")
  if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND flags -ccbin=${CMAKE_CUDA_HOST_COMPILER})
  endif()
  set(${result} ${flags} PARENT_SCOPE)
endfunction()

# Further arguments are architectures, as CMAKE_CUDA_ARCHITECTURES spells them.
function(o8_nvcc_architecture_flags result)
  set(flags "")
  foreach(architecture IN LISTS ARGN)
    if(architecture MATCHES "^(native|all|all-major)$")
      list(APPEND flags -arch=${architecture})
    elseif(architecture MATCHES "^([0-9]+[af]?)(-real|-virtual)?$")
      set(number ${CMAKE_MATCH_1})
      if(NOT CMAKE_MATCH_2 STREQUAL "-virtual")
        list(APPEND flags -gencode=arch=compute_${number},code=sm_${number})
      endif()
      if(NOT CMAKE_MATCH_2 STREQUAL "-real")
        list(APPEND flags -gencode=arch=compute_${number},code=compute_${number})
      endif()
    elseif(architecture) # OFF leaves the choice to CMAKE_CUDA_FLAGS
      message(FATAL_ERROR "'${architecture}' is no CUDA architecture, such as 90 or 80-real")
    endif()
  endforeach()
  set(${result} ${flags} PARENT_SCOPE)
endfunction()

# o8_embed_kernels(TARGET FILE.cu... [ARCHITECTURES ARCHITECTURE...] [PREBUILT FOLDER])
#
# Compiles each file to a fatbin, and embeds it in TARGET as o8_fatbin_FILE, which is ready for
# cuLibraryLoadData() and declared in "TARGET_fatbins.h". The architectures default to the
# library's. With PREBUILT, the fatbins are taken from that folder and not compiled.
function(o8_embed_kernels target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" PREBUILT ARCHITECTURES)
  if(NOT DEFINED arg_ARCHITECTURES)
    set(arg_ARCHITECTURES ${O8_CUDA_ARCHITECTURES})
  endif()
  o8_nvcc_architecture_flags(architecture_flags ${arg_ARCHITECTURES})
  o8_nvcc_host_flags(host_flags)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/${target}_fatbins)
  set(options ${optim8_SOURCE_DIR}/kernels/cuda/nvcc.options)
  set(declarations "")

  foreach(source IN LISTS arg_UNPARSED_ARGUMENTS)
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source STEM name)
    set(symbol o8_fatbin_${name})
    if(arg_PREBUILT)
      set(fatbin ${arg_PREBUILT}/${name}.fatbin)
    else()
      set(fatbin ${folder}/${name}.fatbin)
      # The options come after the user's flags, since they keep the bits equal to the CPU's. The
      # depfile's target is relative because nvcc would not escape a space in it.
      add_custom_command(OUTPUT ${fatbin}
        COMMAND ${CMAKE_CUDA_COMPILER_LAUNCHER} ${O8_NVCC} ${host_flags} --options-file ${options}
                ${architecture_flags} --threads=0 $<$<BOOL:${O8_WERROR}>:--Werror=all-warnings>
                -I${optim8_SOURCE_DIR} -I${optim8_SOURCE_DIR}/include
                -MD -MF ${fatbin}.d -MT ${target}_fatbins/${name}.fatbin
                -fatbin ${source} -o ${fatbin}
        DEPENDS ${source} ${options} ${O8_NVCC}
        DEPFILE ${fatbin}.d
        COMMENT "Compiling the kernels of ${name}.cu"
        COMMAND_EXPAND_LISTS VERBATIM)
    endif()
    configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fatbin.c.in ${folder}/${name}.c @ONLY)
    # Link-time optimization would not see a symbol that only assembly defines.
    set_source_files_properties(${folder}/${name}.c PROPERTIES
                                OBJECT_DEPENDS ${fatbin} COMPILE_OPTIONS -fno-lto)
    target_sources(${target} PRIVATE ${folder}/${name}.c)
    string(APPEND declarations "extern const unsigned char ${symbol}[];\n")
  endforeach()

  string(TOUPPER ${target} prefix)
  list(LENGTH arg_UNPARSED_ARGUMENTS count)
  configure_file(${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fatbins.h.in ${folder}/${target}_fatbins.h @ONLY)
  target_include_directories(${target} PRIVATE ${folder})
endfunction()
