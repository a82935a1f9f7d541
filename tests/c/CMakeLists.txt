pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

set(cards ${CMAKE_CURRENT_BINARY_DIR}/cards)
file(MAKE_DIRECTORY ${cards})

file(GLOB sources CONFIGURE_DEPENDS test_*.c)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source} support.c)
  target_compile_definitions(${name} PRIVATE CARPOOL_COMMAND="$<TARGET_FILE:carpool_command>")
  target_link_libraries(${name} PRIVATE carpool_loader PkgConfig::cmocka)
  set_target_properties(${name} PROPERTIES ENABLE_EXPORTS ON) # for the sanitizers' hooks
  add_dependencies(${name} carpool_command)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 240 ENVIRONMENT
                       "LD_LIBRARY_PATH=${CMAKE_BINARY_DIR}/doubles;CARPOOL_DOUBLE_FOLDER=${cards}")
endforeach()

target_sources(test_rule PRIVATE ${PROJECT_SOURCE_DIR}/src/daemon/rule.c)
target_link_libraries(test_rewrite PRIVATE carpool_preempt)
target_link_libraries(test_interception PRIVATE OpenCL ${CMAKE_DL_LIBS})
target_include_directories(test_interception SYSTEM PRIVATE ${cuda_headers})
target_compile_definitions(test_interception PRIVATE CL_TARGET_OPENCL_VERSION=300)

add_executable(check_copy check_copy.c)
target_link_libraries(check_copy PRIVATE carpool_base)
add_test(NAME check_copy COMMAND check_copy)

add_executable(check_dlsym check_dlsym.c) # scripts/test runs it for arm64

add_test(NAME no_violations COMMAND sh -c "! { cat violations && rm violations; } 2>/dev/null"
         WORKING_DIRECTORY ${cards})

# It calls into the library's insides, so it is made of the same objects.
if(CMAKE_C_COMPILER_ID STREQUAL Clang)
  add_executable(fuzz_peer fuzz_peer.c $<TARGET_OBJECTS:carpool>)
  target_link_libraries(fuzz_peer PRIVATE carpool_base PkgConfig::sodium)
  target_link_options(fuzz_peer PRIVATE -fsanitize=fuzzer)
  add_executable(fuzz_rewrite fuzz_rewrite.c)
  target_link_libraries(fuzz_rewrite PRIVATE carpool_preempt)
  target_link_options(fuzz_rewrite PRIVATE -fsanitize=fuzzer)
  if(CARPOOL_SANITIZE)
    add_test(NAME fuzz_rewrite COMMAND fuzz_rewrite -seed=1 -runs=20000 -max_len=60 -timeout=60)
    add_test(NAME fuzz_peer COMMAND fuzz_peer -seed=1 -runs=8000 -max_len=120 -len_control=0 -timeout=60)
  endif()
endif()
