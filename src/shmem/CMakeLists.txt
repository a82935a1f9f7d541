# OpenSHMEM: the library, its plugin for PMIx, the compilers' wrappers and the launcher.
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(headers ${PROJECT_SOURCE_DIR}/include/carpool-shmem)

add_library(carpool_hub OBJECT job/hub.c job/id.c)

folder_sources(sources .)
list(FILTER sources EXCLUDE REGEX "/(job/hub|job/id|launch/oshrun|pmix/[a-z]+)\\.c$")
set(kernel ${headers}/carpool_shmem/kernel)
set(prelude ${headers}/carpool_shmem/constants.h ${kernel}/layout.h ${kernel}/builtins.h
    ${CMAKE_CURRENT_SOURCE_DIR}/kernels/layer.cl ${kernel}/ring.h ${kernel}/operations.h
    ${kernel}/collectives.h ${kernel}/context_first.h ${kernel}/routines.h)
list(TRANSFORM prelude REPLACE "(.+)" "FILE(\"\\1\")" OUTPUT_VARIABLE prelude_files)
list(JOIN prelude_files " " prelude_files)
configure_file(kernels/prelude.c.in prelude.c @ONLY)
set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/prelude.c PROPERTY OBJECT_DEPENDS ${prelude})

add_library(carpool_shmem SHARED ${sources} ${CMAKE_CURRENT_BINARY_DIR}/prelude.c)
target_include_directories(carpool_shmem SYSTEM PRIVATE ${opencl_layer_headers})
target_include_directories(carpool_shmem PUBLIC $<BUILD_INTERFACE:${headers}>
                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/carpool-shmem>)
target_link_libraries(carpool_shmem PRIVATE carpool_hub carpool_base carpool)
# Never unloaded, because of its fork and exit handlers.
set(exports ${PROJECT_SOURCE_DIR}/packaging/libcarpool-shmem.map)
target_link_options(carpool_shmem PRIVATE LINKER:-z,nodelete LINKER:--version-script=${exports})
set_target_properties(carpool_shmem PROPERTIES OUTPUT_NAME carpool-shmem EXPORT_NAME shmem
                      SOVERSION 1 INSTALL_RPATH $ORIGIN LINK_DEPENDS ${exports})
set_property(SOURCE collectives/operations.c PROPERTY COMPILE_OPTIONS -fwrapv)
if(CMAKE_BUILD_TYPE MATCHES ^Rel AND NOT CARPOOL_DEVELOPER)
  set_property(SOURCE collectives/operations.c APPEND PROPERTY COMPILE_OPTIONS -O3)
endif()
if(CARPOOL_SANITIZE) # thousands of one-line routines, which take longer to optimise than to test
  set_property(SOURCE atomics.c rma.c waits.c collectives/routines.c APPEND PROPERTY COMPILE_OPTIONS -O0)
  target_compile_options(carpool_shmem PRIVATE $<$<C_COMPILER_ID:Clang>:-fno-sanitize=fuzzer-no-link>)
endif()
if(CARPOOL_SANITIZE MATCHES thread) # its fences are for other processes, which TSan does not see
  target_compile_options(carpool_shmem PRIVATE $<$<C_COMPILER_ID:GNU>:-Wno-tsan>)
endif()

pkg_check_modules(pmix NO_CMAKE_PATH IMPORTED_TARGET pmix)
if(pmix_FOUND)
  add_library(carpool_pmix MODULE pmix/absence.c pmix/plugin.c)
  target_link_libraries(carpool_pmix PRIVATE PkgConfig::pmix)
  set_target_properties(carpool_pmix PROPERTIES OUTPUT_NAME carpool-pmix SUFFIX .so.1)
  if(NOT DEFINED CMAKE_INSTALL_RPATH_USE_LINK_PATH) # a site's PMIx is often in a folder of its own
    set_target_properties(carpool_pmix PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
  add_dependencies(carpool_shmem carpool_pmix)
  install(TARGETS carpool_pmix DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

add_executable(carpool-oshrun launch/oshrun.c ../base/process_state.c)
target_link_libraries(carpool-oshrun PRIVATE carpool_hub carpool_base)

file(RELATIVE_PATH include_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
# The standard names have a folder of their own, where they shadow no other implementation's.
set(standard_folder ${CMAKE_INSTALL_LIBDIR}/carpool-shmem/bin)
file(RELATIVE_PATH bin_from_standard ${CMAKE_INSTALL_FULL_LIBDIR}/carpool-shmem/bin
     ${CMAKE_INSTALL_FULL_BINDIR})
foreach(name oshcc oshc++ oshrun)
  configure_file(launch/standard-name.in ${PROJECT_BINARY_DIR}/${standard_folder}/${name} @ONLY)
  install(PROGRAMS ${PROJECT_BINARY_DIR}/${standard_folder}/${name} DESTINATION ${standard_folder})
endforeach()

function(add_wrapper name variable compiler)
  configure_file(launch/oshcc.in ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name} @ONLY)
  install(PROGRAMS ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name} TYPE BIN)
endfunction()
add_wrapper(carpool-oshcc CARPOOL_CC cc)
add_wrapper(carpool-oshc++ CARPOOL_CXX c++)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_INCLUDEDIR})
file(CREATE_LINK ${headers} ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_INCLUDEDIR}/carpool-shmem SYMBOLIC)

install(DIRECTORY ${headers} TYPE INCLUDE)
install(TARGETS carpool-oshrun)
if(SKBUILD)
  install(TARGETS carpool_shmem LIBRARY NAMELINK_SKIP)
  install(TARGETS carpool-oshrun DESTINATION ${SKBUILD_SCRIPTS_DIR}) # it needs no other file
else()
  install(TARGETS carpool_shmem EXPORT carpool)
  configure_file(${PROJECT_SOURCE_DIR}/packaging/carpool-shmem.pc.in carpool-shmem.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/carpool-shmem.pc
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
