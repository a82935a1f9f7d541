# The extension. One build serves Python 3.11 and every later version.
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

folder_sources(sources extension)
add_library(native MODULE ${sources})
target_compile_definitions(native PRIVATE Py_LIMITED_API=0x030B0000)
target_link_libraries(native PRIVATE carpool_loader Python::Module)
set_target_properties(native PROPERTIES
                      PREFIX _ SUFFIX .abi3.so C_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN/lib)
if(SKBUILD)
  install(TARGETS native DESTINATION carpool)
endif()
