# A libcuda.so.1 that interprets PTX. docs/testing.md says what it checks.
enable_language(CXX)
pkg_check_modules(O8_DECOMPRESSORS REQUIRED IMPORTED_TARGET libzstd liblz4)

add_library(o8_standin SHARED
  driver/allocations.cpp driver/contexts.cpp driver/driver.cpp driver/events.cpp driver/fatbin.cpp
  driver/graphs.cpp driver/libraries.cpp driver/streams.cpp
  instructions/accesses.cpp instructions/bits.cpp instructions/collectives.cpp
  instructions/comparisons.cpp instructions/conversions.cpp instructions/floats.cpp
  instructions/instructions.cpp instructions/integer.cpp
  machine/history.cpp machine/launch.cpp machine/memory.cpp machine/warp.cpp
  ptx/builder.cpp ptx/decoder.cpp ptx/module.cpp ptx/statement.cpp ptx/tokens.cpp)
set_target_properties(o8_standin PROPERTIES OUTPUT_NAME cuda SOVERSION 1
                      LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_include_directories(o8_standin PRIVATE . ${PROJECT_SOURCE_DIR})
target_include_directories(o8_standin SYSTEM PRIVATE ${O8_CUDA_INCLUDE_DIR})
target_link_libraries(o8_standin PRIVATE PkgConfig::O8_DECOMPRESSORS Threads::Threads)
target_link_options(o8_standin PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)

# It plays the device, so it stays fast in a sanitized or a debug build. A warp's lanes become the
# vectors of the machine that builds it, which is the one that runs the tests.
target_compile_options(o8_standin PRIVATE -O3 -march=native -fno-sanitize=all -fno-fast-math
                       -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing
                       -fno-semantic-interposition)

add_subdirectory(selftest)

# ../windows/test.sh builds this for Wine. Here it gets the project's warnings and lint.
add_library(o8_nvcuda OBJECT ../windows/nvcuda.c)
target_compile_options(o8_nvcuda PRIVATE "-DFUNCTIONS=FORWARD(cuInit)")
set_target_properties(o8_nvcuda PROPERTIES EXCLUDE_FROM_ALL ON)
