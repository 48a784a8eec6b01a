# All of launcher/ and rendezvous/. scripts/linters/check_includes.py keeps their folders apart.
add_library(idist_launcher STATIC)
idist_target(idist_launcher)
idist_sources(idist_launcher . ../rendezvous)
target_link_libraries(idist_launcher PUBLIC idist_launcher_dependencies)

# The Python of the hook and of the fork server becomes part of the binary.
file(GLOB scripts CONFIGURE_DEPENDS hook/*.py preload/*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts})
set(embedded "#pragma once\n")
foreach(script IN LISTS scripts)
  cmake_path(GET script STEM name)
  file(READ ${script} source)
  string(APPEND embedded "inline constexpr const char* python_${name} = R\"python(${source})python\";\n")
endforeach()
file(CONFIGURE OUTPUT python_sources.inc CONTENT "@embedded@" @ONLY)
target_include_directories(idist_launcher PRIVATE ${PROJECT_BINARY_DIR})
