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

add_library(rig STATIC rig.c format_1.c)
target_link_libraries(rig PUBLIC carpool_daemon)

foreach(simulated test_admission test_arbiter)
  target_link_libraries(${simulated} PRIVATE rig)
  target_link_options(${simulated} PRIVATE LINKER:--wrap=clock_now)
endforeach()
target_link_libraries(test_kept_state PRIVATE rig)
target_link_libraries(test_preprocess PRIVATE carpool_preempt)
target_link_libraries(test_ptx PRIVATE carpool_preempt)
target_link_libraries(test_launches PRIVATE carpool_preempt)
target_link_libraries(test_rule PRIVATE carpool_daemon)
target_link_libraries(test_rewrite PRIVATE carpool_preempt)
target_link_libraries(test_timing PRIVATE carpool_preempt)
target_sources(test_timing PRIVATE ${PROJECT_SOURCE_DIR}/src/preempt/opencl/programs/pace.c)
target_link_libraries(test_interception PRIVATE OpenCL ${CMAKE_DL_LIBS})
target_include_directories(test_interception SYSTEM PRIVATE ${cuda_headers})
target_compile_definitions(test_interception PRIVATE CL_TARGET_OPENCL_VERSION=300)

add_executable(check_copy check_copy.c)
target_link_libraries(check_copy PRIVATE carpool_base)
add_test(NAME check_copy COMMAND check_copy)

add_executable(check_dlsym check_dlsym.c) # scripts/test runs it for arm64

add_test(NAME no_violations COMMAND sh -c "! { cat violations && rm violations; } 2>/dev/null"
         WORKING_DIRECTORY ${cards})

# Here each runs briefly, from a seed. scripts/fuzz runs them for longer.
function(fuzzer name runs length)
  add_executable(fuzz_${name} fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE ${ARGN})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  if(CARPOOL_SANITIZE)
    add_test(NAME fuzz_${name} COMMAND fuzz_${name} -seed=1 -runs=${runs} -max_len=${length}
                                       -len_control=0 -timeout=60 -close_fd_mask=2)
  endif()
endfunction()

if(CMAKE_C_COMPILER_ID STREQUAL Clang)
  fuzzer(checkpoint 30000 16 carpool_loader)
  fuzzer(daemon 5000 200 rig)
  fuzzer(kept_state 5000 100 rig)
  fuzzer(rewrite 20000 60 carpool_preempt)
  # These call into the library's insides, so they are made of the same objects.
  fuzzer(peer 8000 120 carpool_base PkgConfig::sodium)
  target_sources(fuzz_peer PRIVATE $<TARGET_OBJECTS:carpool>)
  fuzzer(handshake 1500 40 carpool_base PkgConfig::sodium)
  target_sources(fuzz_handshake PRIVATE $<TARGET_OBJECTS:carpool>)
  add_dependencies(fuzz_handshake carpool_tls)
  file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  file(CREATE_LINK ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libcarpool-tls.so.1
       ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/libcarpool-tls.so.1 SYMBOLIC)
endif()
