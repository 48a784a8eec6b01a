# All of launcher/ and rendezvous/. scripts/linters/check_includes.py keeps their folders apart.
# Time is spent only where output, connections and the store's requests pass. At -O1 the rest compiles 40% faster.
set(busy cli output process third_party ../rendezvous/net ../rendezvous/services)
file(GLOB others CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} * ../rendezvous/*)
list(REMOVE_ITEM others CMakeLists.txt ${busy})

add_library(idist_control OBJECT)
idist_target(idist_control)
idist_sources(idist_control ${others})
target_link_libraries(idist_control PRIVATE idist_launcher_dependencies)
target_compile_options(idist_control PRIVATE $<$<CONFIG:Release>:-O1>)

add_library(idist_launcher STATIC $<TARGET_OBJECTS:idist_control>)
idist_target(idist_launcher)
idist_sources(idist_launcher ${busy})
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
target_include_directories(idist_control PRIVATE ${PROJECT_BINARY_DIR})
