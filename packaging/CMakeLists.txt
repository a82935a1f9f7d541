# What is installed beside the programs: manual pages, completions and systemd's units.
if(SKBUILD) # into the environment's prefix, where man and the shells look for them
  set(share ${SKBUILD_DATA_DIR}/share)
  set(manual ${share}/man)
else()
  set(share ${CMAKE_INSTALL_DATADIR})
  set(manual ${CMAKE_INSTALL_MANDIR})
endif()

install(FILES man/carpool.1 man/carpool-oshcc.1 man/carpool-oshrun.1 DESTINATION ${manual}/man1)
install(FILES man/carpool-oshcc.1 DESTINATION ${manual}/man1 RENAME carpool-oshc++.1)
install(FILES man/libcarpool.3 DESTINATION ${manual}/man3)
install(FILES completion/carpool.bash DESTINATION ${share}/bash-completion/completions RENAME carpool)
install(FILES completion/carpool.zsh DESTINATION ${share}/zsh/site-functions RENAME _carpool)
install(FILES completion/carpool.fish DESTINATION ${share}/fish/vendor_completions.d)

set(CARPOOL_NOTICES "" CACHE PATH "The notices of libraries that are linked statically")
if(SKBUILD AND CARPOOL_NOTICES)
  install(DIRECTORY ${CARPOOL_NOTICES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses/third-party)
endif()

# A unit names the command in full, and the prefix is known only while installing.
if(NOT SKBUILD)
  foreach(manager system user)
    set(unit ${CMAKE_CURRENT_BINARY_DIR}/${manager}/carpool.service)
    install(CODE "
      get_filename_component(prefix \"\${CMAKE_INSTALL_PREFIX}\" ABSOLUTE)
      get_filename_component(bindir \"${CMAKE_INSTALL_BINDIR}\" ABSOLUTE BASE_DIR \"\${prefix}\")
      configure_file(\"${CMAKE_CURRENT_SOURCE_DIR}/systemd/${manager}.service.in\" \"${unit}\" @ONLY)")
    install(FILES ${unit} DESTINATION lib/systemd/${manager})
  endforeach()
  install(FILES systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME carpool.conf)
endif()
