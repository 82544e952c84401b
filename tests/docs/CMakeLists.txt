include(snippets.cmake)

add_executable(o8_doc_tests ../main.c test_snippets.c)
target_link_libraries(o8_doc_tests PRIVATE o8_test_support)
foreach(page README.md docs/api.md docs/checkpoints.md)
  o8_doc_snippets(o8_doc_tests PAGE ${page} TEST test_snippets.c LANGUAGES c)
endforeach()
o8_add_suites(o8_doc_tests cpu snippets)

add_test(NAME cpu.links COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}
                                -P ${CMAKE_CURRENT_SOURCE_DIR}/links.cmake)
add_test(NAME cpu.includes COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}
                                   -P ${CMAKE_CURRENT_SOURCE_DIR}/includes.cmake)
o8_run_on(cpu cpu.links)
o8_run_on(cpu cpu.includes)
