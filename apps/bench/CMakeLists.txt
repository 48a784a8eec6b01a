add_executable(idist-bench main.cpp)
idist_target(idist-bench)
target_link_libraries(idist-bench PRIVATE idist::training CLI11::CLI11)
idist_install_program(idist-bench)
# Filling and checking are not timed, but unless they are vectorized they take longer than what is.
target_compile_options(idist-bench PRIVATE $<$<CONFIG:Release>:-O3>)

# Built here only to keep it compiling.
if(TARGET idist_mpi AND IDIST_BUILD_TESTS)
  idist_test_program(mpi_peer mpi_peer.cpp)
  target_link_libraries(mpi_peer PRIVATE MPI::MPI_CXX)
endif()

if(IDIST_BUILD_TESTS)
  idist_test_program(count_schedules count_schedules.cpp
                     ${PROJECT_SOURCE_DIR}/runtime/backends/cpu/internode/schedule.cpp)
endif()
