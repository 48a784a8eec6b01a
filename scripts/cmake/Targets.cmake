# Settings that every target of the project shares.

if(IDIST_SANITIZE)
  add_compile_options(-fsanitize=${IDIST_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${IDIST_SANITIZE})
endif()
if(IDIST_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()
if(IDIST_UNITY)
  # g++ takes every included source for a header, which other units might include too.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endif()

# Private headers are included by their path from the project's root.
function(idist_target name)
  set_property(GLOBAL APPEND PROPERTY idist_targets ${name})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${IDIST_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_compile_options(${name} PRIVATE -Wall -Wextra -Wno-missing-field-initializers
                                         $<$<BOOL:${IDIST_WERROR}>:-Werror>)
endfunction()

# A shared library of ours. It exports only what its headers put under `#pragma GCC visibility push(default)`.
function(idist_shared_library name)
  idist_target(${name})
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  # A definition is exported only if it follows its declaration.
  target_compile_options(${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wmissing-declarations>)
  get_target_property(type ${name} TYPE)
  if(type STREQUAL SHARED_LIBRARY)
    set_target_properties(${name} PROPERTIES VERSION ${PROJECT_VERSION}
                                             SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  endif()
  if(NOT IDIST_SANITIZE) # whose runtime only programs link
    target_link_options(${name} PRIVATE LINKER:--no-undefined)
  endif()
endfunction()

# Adds every source under the folders. A unity build compiles each folder as one unit.
function(idist_sources name)
  list(TRANSFORM ARGN APPEND /*.cpp)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  foreach(source IN LISTS sources)
    cmake_path(NORMAL_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    target_sources(${name} PRIVATE ${source})
    set_source_files_properties(${source} TARGET_DIRECTORY ${name} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${name} PROPERTIES UNITY_BUILD_MODE GROUP)
endfunction()

# A program for the tests, kept out of bin/.
function(idist_test_program name)
  add_executable(${name} ${ARGN})
  idist_target(${name})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endfunction()

# A Catch2 program that CTest runs.
function(idist_unit_test name)
  idist_test_program(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE Catch2::Catch2WithMain)
  add_test(NAME ${name} COMMAND ${name})
endfunction()
