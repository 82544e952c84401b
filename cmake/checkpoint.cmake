# Checkpoints. Jansson is linked; xxHash is compiled in from its header, and needed only to build.

find_package(PkgConfig REQUIRED)
pkg_check_modules(O8_JANSSON REQUIRED IMPORTED_TARGET jansson>=2.11)
pkg_check_modules(O8_XXHASH REQUIRED libxxhash>=0.8)

set(o8_checkpoint_sources
    abi_0_1 arrays checksum checksum_avx2 file header json json_fields
    load manifest match pieces reader records replace save transfer)
list(TRANSFORM o8_checkpoint_sources REPLACE "(.+)" "src/checkpoint/\\1.c")
add_library(o8_checkpoint OBJECT ${o8_checkpoint_sources})
o8_configure_part(o8_checkpoint)
target_compile_definitions(o8_checkpoint PRIVATE _GNU_SOURCE)
target_include_directories(o8_checkpoint SYSTEM PRIVATE ${O8_XXHASH_INCLUDE_DIRS})
target_link_libraries(o8_checkpoint PRIVATE PkgConfig::O8_JANSSON)
if(TARGET o8_avx2)
  set_source_files_properties(src/checkpoint/checksum_avx2.c PROPERTIES COMPILE_OPTIONS -mavx2)
  target_compile_definitions(o8_checkpoint PRIVATE O8_HAVE_CHECKSUM_AVX2)
endif()

target_sources(optim8 PRIVATE $<TARGET_OBJECTS:o8_checkpoint>)
target_link_libraries(optim8 PRIVATE PkgConfig::O8_JANSSON)
