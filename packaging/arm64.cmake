# Cross-compiles for arm64 with Debian's gcc-aarch64-linux-gnu. CARPOOL_ARM64_ROOT is a folder in
# which the arm64 packages of the libraries are unpacked; without it, they are the system's own.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES CARPOOL_ARM64_ROOT)

set(arm64_libraries ${CARPOOL_ARM64_ROOT}/usr/lib/aarch64-linux-gnu)
set(ENV{PKG_CONFIG_LIBDIR} ${arm64_libraries}/pkgconfig)
if(CARPOOL_ARM64_ROOT)
  set(ENV{PKG_CONFIG_SYSROOT_DIR} ${CARPOOL_ARM64_ROOT})
  set(CMAKE_LIBRARY_PATH ${arm64_libraries})
  set(CMAKE_INCLUDE_PATH ${CARPOOL_ARM64_ROOT}/usr/include)
  set(CMAKE_C_STANDARD_INCLUDE_DIRECTORIES ${CARPOOL_ARM64_ROOT}/usr/include
      ${CARPOOL_ARM64_ROOT}/usr/include/aarch64-linux-gnu)
endif()
