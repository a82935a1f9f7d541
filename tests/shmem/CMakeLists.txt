# The Python tests build these with the installed wrapper. Here they are for the sanitizers.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(shmem_cases ${sources} kernels/driver.c kernels/threads.c)
target_compile_options(shmem_cases PRIVATE -O0 $<$<C_COMPILER_ID:Clang>:-fno-sanitize=fuzzer-no-link>)
target_link_libraries(shmem_cases PRIVATE carpool_shmem Threads::Threads)
add_dependencies(shmem_cases carpool-oshrun carpool_command)

if(CARPOOL_SANITIZE)
  foreach(transport mapped tcp)
    add_test(NAME shmem_${transport}
             COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with-daemon $<TARGET_FILE:carpool_command>
                     $<TARGET_FILE:carpool-oshrun> -np 3 $<TARGET_FILE:shmem_cases>
                     rma atomics collectives teams memory threads)
    set_tests_properties(shmem_${transport} PROPERTIES TIMEOUT 240
                         ENVIRONMENT CARPOOL_TRANSPORT=${transport})
  endforeach()
  add_test(NAME shmem_proxy
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/with-daemon $<TARGET_FILE:carpool_command>
                   $<TARGET_FILE:carpool-oshrun> -np 2 $<TARGET_FILE:shmem_cases> threads)
  set_tests_properties(shmem_proxy PROPERTIES TIMEOUT 240 ENVIRONMENT CARPOOL_SHMEM_PROXY=always)
endif()

# For the linters.
pkg_check_modules(mpi REQUIRED IMPORTED_TARGET ompi-c)
add_library(shmem_programs OBJECT EXCLUDE_FROM_ALL programs/frugal.c programs/profiled.c programs/with_mpi.c
            kernels/opencl.c kernels/card.c)
target_link_libraries(shmem_programs PRIVATE carpool_shmem PkgConfig::mpi)
