# Adds the backends that this machine can build to idist_runtime.
set(backends ${CMAKE_CURRENT_LIST_DIR})

target_sources(idist_runtime PRIVATE ${backends}/gloo.cpp ${backends}/mpi/loader.cpp)
set_source_files_properties(${backends}/gloo.cpp PROPERTIES INCLUDE_DIRECTORIES ${backends}/gloo_names)

if(TARGET LibTorch::NCCL)
  target_sources(idist_runtime PRIVATE ${backends}/nccl.cpp)
  target_link_libraries(idist_runtime PRIVATE LibTorch::NCCL)
else()
  target_sources(idist_runtime PRIVATE ${backends}/nccl_absent.cpp)
endif()

set(mpi_family None)
set_source_files_properties(${backends}/mpi/loader.cpp PROPERTIES COMPILE_DEFINITIONS IDIST_MPI_FAMILY=${mpi_family})
