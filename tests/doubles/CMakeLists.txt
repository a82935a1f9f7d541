# Test doubles of the vendors' drivers, and the check of our declarations. They are never installed.
# The CUDA and HIP headers are those in PyTorch's own dependencies.
cmake_minimum_required(VERSION 3.21)
if(NOT PROJECT_NAME)
  project(doubles C)
  add_compile_options(-O2 -Wall -Wextra -Werror)
  add_compile_definitions(_GNU_SOURCE)
  include_directories(../../src)
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
find_path(cuda_headers cuda.h HINTS ${Python_SITEARCH}/nvidia/cu13/include)
find_path(hip_headers hip/hip_runtime_api.h HINTS ${Python_SITEARCH}/triton/backends/amd/include)
find_path(opencl_headers CL/cl.h)
if(NOT (cuda_headers AND hip_headers AND opencl_headers))
  message(FATAL_ERROR "The vendors' headers are missing; scripts/test installs them.")
endif()
include_directories(SYSTEM ${cuda_headers} ${hip_headers})
add_compile_definitions(__HIP_PLATFORM_AMD__ CL_TARGET_OPENCL_VERSION=300)

add_library(declarations OBJECT declarations.c)

add_compile_options(-ftls-model=initial-exec) # LeakSanitizer crashes on the dynamic kind
add_library(card STATIC card.c extents.c ordinary.c ranges.c streams.c)
set_target_properties(card PROPERTIES POSITION_INDEPENDENT_CODE ON C_VISIBILITY_PRESET hidden)

function(add_double source name suffix)
  add_library(double_${source} MODULE ${source}.c ${ARGN})
  target_link_libraries(double_${source} PRIVATE card)
  set_target_properties(double_${source} PROPERTIES OUTPUT_NAME ${name} SUFFIX ${suffix}
                        LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/doubles)
endfunction()

set(generated driver_source.c runtime_source.c nvml_source.c)
add_custom_command(OUTPUT ${generated} DEPENDS entry_points.py
                   COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/entry_points.py
                           ${cuda_headers})
add_custom_target(generated_for_doubles DEPENDS ${generated})
set_source_files_properties(${generated} PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=all")
set(interpreter ptx/arithmetic.c ptx/execution.c ptx/reader.c ptx/words.c)
set_source_files_properties(${interpreter} PROPERTIES COMPILE_OPTIONS -fno-sanitize=all) # for speed
add_double(cuda cuda .so.1 cuda_graphs.c cuda_kernels.c cuda_lookup.c cuda_pools.c
           ${interpreter} driver_source.c)
target_include_directories(double_cuda PRIVATE .)
target_link_options(double_cuda PRIVATE LINKER:-Bsymbolic LINKER:-soname,libcuda.so.1)
add_double(nvml nvidia-ml .so.1 nvml_source.c)
target_link_options(double_nvml PRIVATE LINKER:-Bsymbolic LINKER:-soname,libnvidia-ml.so.1)

# In a folder of its own, so that only a program that preloads it gets it.
add_library(double_runtime MODULE runtime/blas.c runtime/devices.c runtime/launches.c
            runtime/memory.c runtime/streams.c runtime_source.c)
set_target_properties(double_runtime PROPERTIES OUTPUT_NAME cudart SUFFIX .so.13
                      LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/doubles/runtime)
target_link_options(double_runtime PRIVATE LINKER:-Bsymbolic LINKER:-soname,libcudart.so.13
                    LINKER:--version-script,${CMAKE_CURRENT_SOURCE_DIR}/runtime/exports.map)
foreach(each cuda nvml runtime)
  add_dependencies(double_${each} generated_for_doubles)
endforeach()

add_double(hip amdhip64 .so)
add_double(ascend ascendcl .so)
