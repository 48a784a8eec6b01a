add_executable(idistrun main.cpp)
idist_target(idistrun)
target_compile_definitions(idistrun PRIVATE IDIST_VERSION="${PROJECT_VERSION}")
target_link_libraries(idistrun PRIVATE idist_launcher)

if(IDIST_SANITIZE)
  # Spares every start the relocation of UBSan's tables, which are a third of the binary.
  target_link_options(idistrun PRIVATE -no-pie LINKER:--gc-sections)
else()
  # glibc stays dynamic: linked statically, it crashes on loading the host's name services.
  target_link_options(idistrun PRIVATE -static-libstdc++ -static-libgcc LINKER:--gc-sections $<$<CONFIG:Release>:-s>)
  # conda's compiler adds a search path into its own environment.
  file(GENERATE OUTPUT remove_rpath.cmake CONTENT "file(RPATH_REMOVE FILE [[$<TARGET_FILE:idistrun>]])\n")
  add_custom_command(TARGET idistrun POST_BUILD VERBATIM
                     COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_BINARY_DIR}/remove_rpath.cmake)
  idist_install_launcher()
endif()
