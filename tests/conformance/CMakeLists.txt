if(NOT IDIST_BUILD_RUNTIME)
  return()
endif()

add_library(conformance_support STATIC process_group.cpp suite.cpp
            $<FILTER:$<TARGET_OBJECTS:idist_runtime>,INCLUDE,/gloo/>)
idist_target(conformance_support)
target_link_libraries(conformance_support PUBLIC idist::runtime)

idist_test_program(conformance main.cpp movement.cpp reductions.cpp traffic.cpp values.cpp)
idist_test_program(scenario scenarios.cpp)
target_link_libraries(conformance PRIVATE conformance_support)
target_link_libraries(scenario PRIVATE conformance_support spdlog::spdlog)
idist_use_spdlogs_fmt(scenario PRIVATE)

if(TARGET idist_mpi)
  idist_test_program(plain_mpi plain_mpi.cpp)
  target_link_libraries(plain_mpi PRIVATE MPI::MPI_CXX)
endif()

# These call what the library does not export, so they link its objects.
idist_unit_test(library_test shared_memory_test.cpp placement_test.cpp blame_test.cpp)
idist_test_program(kernels_check kernels_check.cpp)
idist_test_program(stranded stranded.cpp)
add_test(NAME kernels_check COMMAND kernels_check)
get_target_property(libraries idist_runtime LINK_LIBRARIES)
foreach(target library_test kernels_check stranded)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/runtime/include)
  target_link_libraries(${target} PRIVATE $<TARGET_OBJECTS:idist_runtime> ${libraries})
  add_dependencies(${target} idist_runtime)
endforeach()

# These spend their time in the library, and would only take longer to compile.
foreach(target conformance_support conformance scenario library_test kernels_check stranded)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
