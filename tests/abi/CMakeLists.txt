# One program, built with release 0.1.0's header and with today's, against today's shared library.
add_executable(o8_abi_old main.c)
target_include_directories(o8_abi_old BEFORE PRIVATE 0.1.0)
add_executable(o8_abi_new main.c)
foreach(program o8_abi_old o8_abi_new)
  target_link_libraries(${program} PRIVATE optim8_shared)
endforeach()
target_compile_definitions(o8_abi_old PRIVATE OPTIONS_BYTES=200)

add_test(NAME cpu.abi COMMAND sh -c "a=$(\"$1\") && b=$(\"$2\") && test -n \"$a\" && test \"$a\" = \"$b\""
                              sh $<TARGET_FILE:o8_abi_old> $<TARGET_FILE:o8_abi_new>)
o8_run_on(cpu cpu.abi)
