add_library(bench_bare MODULE ${PROJECT_SOURCE_DIR}/src/bench/blocks.c sockets.c)
target_link_libraries(bench_bare PRIVATE PkgConfig::openssl Threads::Threads)
add_executable(bench_delay delay.c)

if(ucx_FOUND)
  add_executable(bench_small small.c)
  target_link_libraries(bench_small PRIVATE carpool PkgConfig::ucx)
endif()

add_library(bench_orders OBJECT orders.c)
target_link_libraries(bench_orders PUBLIC OpenCL)
foreach(name bandwidth kernels)
  add_executable(bench_${name} ${name}.c)
  target_link_libraries(bench_${name} PRIVATE bench_orders)
endforeach()

add_executable(bench_shmem shmem.c) # for the linters; the benchmark builds it with each wrapper
target_link_libraries(bench_shmem PRIVATE carpool_shmem)
