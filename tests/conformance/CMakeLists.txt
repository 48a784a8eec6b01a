if(NOT IDIST_BUILD_RUNTIME)
  return()
endif()

add_library(conformance_support STATIC process_group.cpp suite.cpp)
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

idist_unit_test(library_test shared_memory_test.cpp placement_test.cpp)
target_link_libraries(library_test PRIVATE idist::runtime)

idist_test_program(kernels_check kernels_check.cpp)
target_link_libraries(kernels_check PRIVATE idist::runtime)
add_test(NAME kernels_check COMMAND kernels_check)

# These spend their time in the library, and would only take longer to compile.
foreach(target conformance_support conformance scenario library_test kernels_check)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
