# What cmake --install installs, in the components launcher, library and programs; and what goes into the wheel.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Our libraries are found from each file's own place, so the prefix can move. LibTorch and the rest stay where they are.
function(_idist_set_search_path target folder)
  cmake_path(ABSOLUTE_PATH folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX})
  cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_LIBDIR BASE_DIRECTORY ${folder} OUTPUT_VARIABLE to_libraries)
  set(path $ORIGIN/${to_libraries} $ORIGIN/../lib ${CMAKE_INSTALL_RPATH})
  if(LibTorch_CPU_LIBRARY)
    cmake_path(GET LibTorch_CPU_LIBRARY PARENT_PATH libtorch)
    list(APPEND path ${libtorch})
  endif()
  # INSTALL_RPATH_USE_LINK_PATH leaves out an environment within the checkout.
  foreach(prefix IN LISTS CMAKE_PREFIX_PATH)
    cmake_path(IS_PREFIX CMAKE_SOURCE_DIR ${prefix} NORMALIZE is_within)
    if(is_within AND EXISTS ${prefix}/lib)
      list(APPEND path ${prefix}/lib)
    endif()
  endforeach()
  list(REMOVE_DUPLICATES path)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "${path}" INSTALL_RPATH_USE_LINK_PATH ON)
  # The same path serves in the build folder. Else CMake reserves room with empty entries, which mean the working folder.
  get_property(has_several_configurations GLOBAL PROPERTY GENERATOR_IS_MULTI_CONFIG)
  if(NOT has_several_configurations)
    set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  endif()
endfunction()

# Installs a program that links the library.
function(idist_install_program target)
  if(IDIST_INSTALL)
    _idist_set_search_path(${target} ${CMAKE_INSTALL_BINDIR})
    install(TARGETS ${target} COMPONENT programs)
  endif()
endfunction()

function(idist_install_library)
  if(NOT IDIST_INSTALL OR NOT IDIST_BUILD_RUNTIME)
    return()
  endif()
  foreach(target idist_runtime idist_training)
    _idist_set_search_path(${target} ${CMAKE_INSTALL_LIBDIR})
    install(TARGETS ${target} EXPORT idist LIBRARY COMPONENT library INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  endforeach()
  foreach(module idist_mpi idist_xla)
    if(TARGET ${module})
      _idist_set_search_path(${module} ${CMAKE_INSTALL_LIBDIR})
      install(TARGETS ${module} LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT library)
    endif()
  endforeach()
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/runtime/include/idist TYPE INCLUDE COMPONENT library)

  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(made ${PROJECT_BINARY_DIR}/package)
  set(destination ${CMAKE_INSTALL_LIBDIR}/cmake/idist)
  cmake_path(GET LibTorch_CPU_LIBRARY PARENT_PATH libtorch)
  cmake_path(GET libtorch PARENT_PATH libtorch)
  set(built_with ${libtorch} ${nlohmann_json_DIR} ${spdlog_DIR} ${fmt_DIR})
  configure_file(${here}/idistConfig.cmake.in ${made}/idistConfig.cmake @ONLY)
  write_basic_package_version_file(${made}/idistConfigVersion.cmake COMPATIBILITY SameMajorVersion)
  install(EXPORT idist NAMESPACE idist:: FILE idistTargets.cmake DESTINATION ${destination} COMPONENT library)
  install(FILES ${made}/idistConfig.cmake ${made}/idistConfigVersion.cmake ${here}/FindLibTorch.cmake
                ${here}/SpdlogsFmt.cmake DESTINATION ${destination} COMPONENT library)
endfunction()

# idistrun, with the man page and the completions that it prints itself.
function(idist_install_launcher)
  if(NOT IDIST_INSTALL)
    return()
  endif()
  set(bin ${CMAKE_INSTALL_BINDIR})
  set(share ${CMAKE_INSTALL_DATAROOTDIR})
  set(man ${CMAKE_INSTALL_MANDIR})
  set(made ${CMAKE_CURRENT_BINARY_DIR})
  if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
    set(bin ${SKBUILD_SCRIPTS_DIR})
    set(share ${SKBUILD_DATA_DIR}/share)
    set(man ${share}/man)
    # idistrun/_native.py picks from these what it compiles against the user's torch.
    install(DIRECTORY ${PROJECT_SOURCE_DIR}/runtime DESTINATION idistrun/sources COMPONENT launcher
            FILES_MATCHING PATTERN *.?pp REGEX "/runtime/(bootstrap|collectives|supervision|training|python/idistrun)$" EXCLUDE)
    # launcher/plan/program.cpp looks for this.
    file(WRITE ${made}/from-wheel "While this file exists, bin/idistrun runs scripts with the Python beside it.\n")
    install(FILES ${made}/from-wheel DESTINATION ${share}/idistrun COMPONENT launcher)
    if(IDIST_LICENSES) # a folder that scripts/package fills
      install(DIRECTORY ${IDIST_LICENSES} DESTINATION ${share}/doc/idistrun COMPONENT launcher)
    endif()
  else()
    install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs DESTINATION ${CMAKE_INSTALL_DOCDIR} COMPONENT launcher)
    install(FILES ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC COMPONENT launcher)
  endif()
  install(PROGRAMS $<TARGET_FILE:idistrun> DESTINATION ${bin} COMPONENT launcher)
  if(CMAKE_CROSSCOMPILING)
    return()
  endif()
  add_custom_command(TARGET idistrun POST_BUILD VERBATIM
                     COMMAND idistrun --print-manual > ${made}/idistrun.1
                     COMMAND idistrun --print-completion bash > ${made}/idistrun.bash
                     COMMAND idistrun --print-completion zsh > ${made}/_idistrun
                     COMMAND idistrun --print-completion fish > ${made}/idistrun.fish)
  install(FILES ${made}/idistrun.1 DESTINATION ${man}/man1 COMPONENT launcher)
  install(FILES ${made}/idistrun.bash RENAME idistrun DESTINATION ${share}/bash-completion/completions COMPONENT launcher)
  install(FILES ${made}/_idistrun DESTINATION ${share}/zsh/site-functions COMPONENT launcher)
  install(FILES ${made}/idistrun.fish DESTINATION ${share}/fish/vendor_completions.d COMPONENT launcher)
endfunction()
