cmake_minimum_required(VERSION 3.21)
project(carpool VERSION 0.1.0 LANGUAGES C)

option(CARPOOL_DEVELOPER "Also build the tests, examples and benchmarks; warnings are errors" OFF)
set(CARPOOL_SANITIZE "" CACHE STRING "Passed to -fsanitize")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
if(SKBUILD) # a wheel keeps the same layout inside the package
  set(CMAKE_INSTALL_BINDIR carpool/bin)
  set(CMAKE_INSTALL_LIBDIR carpool/lib)
  set(CMAKE_INSTALL_INCLUDEDIR carpool/include)
endif()
include(GNUInstallDirs)

find_package(Threads REQUIRED)
find_package(PkgConfig)
if(PkgConfig_FOUND)
  pkg_check_modules(sodium IMPORTED_TARGET libsodium)
  pkg_check_modules(event IMPORTED_TARGET libevent_core libevent_extra)
  pkg_check_modules(curses IMPORTED_TARGET ncursesw)
  pkg_check_modules(jansson IMPORTED_TARGET jansson)
  pkg_check_modules(yajl IMPORTED_TARGET yajl>=2)
endif()
if(NOT (sodium_FOUND AND event_FOUND AND jansson_FOUND AND yajl_FOUND AND curses_FOUND))
  message(FATAL_ERROR "Carpool needs pkg-config, libsodium, libevent, Jansson, YAJL and ncursesw.\n"
    "On Debian: apt-get install pkg-config libsodium-dev libevent-dev libjansson-dev libyajl-dev "
    "libncurses-dev")
endif()

set(CMAKE_C_STANDARD 11)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra -Wstrict-prototypes -Werror=implicit-function-declaration
                    -fno-semantic-interposition -fno-plt)
add_compile_definitions(_GNU_SOURCE CARPOOL_VERSION="${PROJECT_VERSION}")
include_directories(include src)
if(CARPOOL_DEVELOPER)
  add_compile_options(-Werror)
endif()
if(CARPOOL_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL Debug)
  add_compile_options(-DCARPOOL_CHECK_INVARIANTS -UNDEBUG)
endif()
if(CARPOOL_SANITIZE)
  add_compile_options(-O1 -fsanitize=${CARPOOL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${CARPOOL_SANITIZE})
  add_compile_options($<$<C_COMPILER_ID:Clang>:-fsanitize=fuzzer-no-link>)
endif()

# The library finds the command, and the command the library, by relative paths. The build tree has
# the installed layout so that the same paths hold there.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_BINDIR})
file(RELATIVE_PATH bin_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_BINDIR})
file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

function(folder_sources variable)
  list(TRANSFORM ARGN APPEND /*.c)
  file(GLOB_RECURSE found CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# Floors 0 and 1 are linked into each program that needs them, except for the state that they share.
folder_sources(sources src/base src/connection src/device src/protocol src/syntax)
list(FILTER sources EXCLUDE REGEX "/(process_state|tls_plugin)\\.c$")
add_library(carpool_base STATIC ${sources})
set_target_properties(carpool_base PROPERTIES C_VISIBILITY_PRESET hidden)
target_link_libraries(carpool_base PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

folder_sources(sources src/client src/transfer)
list(FILTER sources EXCLUDE REGEX "/ucx/plugin\\.c$")
add_library(carpool SHARED ${sources} src/base/process_state.c)
target_compile_definitions(carpool PRIVATE CARPOOL_COMMAND_FROM_LIBRARY="${bin_from_lib}/carpool")
target_include_directories(carpool INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(carpool PRIVATE carpool_base PkgConfig::sodium)
# Never unloaded, because its fork handlers and threads may outlive dlclose().
target_link_options(carpool PRIVATE LINKER:-z,nodelete
                    LINKER:--version-script=${PROJECT_SOURCE_DIR}/packaging/libcarpool.map)
set_target_properties(carpool PROPERTIES
                      SOVERSION 1 LINK_DEPENDS ${PROJECT_SOURCE_DIR}/packaging/libcarpool.map)

# A small request passes through many short functions, which this inlines across files.
if(CMAKE_C_COMPILER_ID STREQUAL GNU AND NOT CARPOOL_DEVELOPER)
  include(CheckIPOSupported)
  check_ipo_supported(RESULT whole_program)
  set_target_properties(carpool carpool_base PROPERTIES INTERPROCEDURAL_OPTIMIZATION ${whole_program})
endif()

# Loaded when needed, so that a machine without UCX or OpenSSL can still run the rest.
# Not from CMake's prefixes, which under pip include wheels of UCX with broken .pc files.
pkg_check_modules(ucx NO_CMAKE_PATH IMPORTED_TARGET ucx>=1.13)
if(ucx_FOUND)
  add_library(carpool_ucx MODULE src/transfer/transports/ucx/plugin.c)
  target_link_libraries(carpool_ucx PRIVATE PkgConfig::ucx)
  set_target_properties(carpool_ucx PROPERTIES OUTPUT_NAME carpool-ucx SUFFIX .so.1
                        C_VISIBILITY_PRESET hidden)
  add_dependencies(carpool carpool_ucx)
  install(TARGETS carpool_ucx DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

pkg_check_modules(openssl NO_CMAKE_PATH IMPORTED_TARGET libssl>=3 libcrypto)
if(openssl_FOUND)
  add_library(carpool_tls MODULE src/connection/tls_plugin.c)
  target_link_libraries(carpool_tls PRIVATE PkgConfig::openssl Threads::Threads)
  set_target_properties(carpool_tls PROPERTIES OUTPUT_NAME carpool-tls SUFFIX .so.1
                        C_VISIBILITY_PRESET hidden)
  add_dependencies(carpool carpool_tls)
  install(TARGETS carpool_tls DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()

folder_sources(sources src/formats src/loader)
add_library(carpool_loader STATIC ${sources})
set_target_properties(carpool_loader PROPERTIES C_VISIBILITY_PRESET hidden)
target_link_libraries(carpool_loader PUBLIC carpool_base carpool PRIVATE PkgConfig::yajl)
list(TRANSFORM yajl_INCLUDE_DIRS APPEND /..) # its .pc names the folder that its headers begin with
target_include_directories(carpool_loader PRIVATE ${yajl_INCLUDE_DIRS})

add_subdirectory(src/preempt)
add_subdirectory(src/shmem)

add_library(carpool_output STATIC src/output/rows.c)
target_link_libraries(carpool_output PUBLIC carpool_base carpool PkgConfig::jansson)

folder_sources(sources src/daemon)
add_library(carpool_daemon STATIC ${sources})
target_link_libraries(carpool_daemon PUBLIC carpool_base carpool PkgConfig::event PkgConfig::sodium)

add_subdirectory(src/bench)

folder_sources(sources src/cli)
add_executable(carpool_command ${sources})
target_compile_definitions(carpool_command PRIVATE CARPOOL_LIBRARIES_FROM_COMMAND="${lib_from_bin}")
target_link_libraries(carpool_command PRIVATE carpool_daemon carpool_loader carpool_output
                      PkgConfig::curses)
set_target_properties(carpool_command PROPERTIES
                      OUTPUT_NAME carpool INSTALL_RPATH $ORIGIN/${lib_from_bin})

install(TARGETS carpool_command)
install(FILES include/carpool.h TYPE INCLUDE)
if(SKBUILD)
  install(TARGETS carpool LIBRARY NAMELINK_SKIP) # a wheel cannot hold links
else()
  include(CMakePackageConfigHelpers)
  write_basic_package_version_file(carpoolConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
  configure_file(packaging/carpool.pc.in carpool.pc @ONLY)
  install(TARGETS carpool EXPORT carpool)
  install(EXPORT carpool NAMESPACE carpool:: FILE carpoolConfig.cmake
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/carpool)
  install(FILES ${PROJECT_BINARY_DIR}/carpoolConfigVersion.cmake
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/carpool)
  install(FILES ${PROJECT_BINARY_DIR}/carpool.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
add_subdirectory(packaging)

if(SKBUILD OR (CARPOOL_DEVELOPER AND NOT CARPOOL_SANITIZE AND NOT CMAKE_CROSSCOMPILING))
  add_subdirectory(python)
endif()
if(CARPOOL_DEVELOPER)
  enable_testing()
  add_subdirectory(tests/doubles)
  add_subdirectory(tests/c)
endif()
if(CARPOOL_DEVELOPER AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(tests/shmem)
  add_subdirectory(bench)
  file(GLOB sweep CONFIGURE_DEPENDS tests/sweep/*.c) # for the linters; the tests build them
  add_library(sweep OBJECT EXCLUDE_FROM_ALL ${sweep})
  file(GLOB_RECURSE examples CONFIGURE_DEPENDS examples/*.c) # for their warnings; tests run them
  add_library(examples OBJECT ${examples})
  target_link_libraries(examples PRIVATE carpool_shmem)
endif()
