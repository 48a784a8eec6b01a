if(IDIST_BUILD_LAUNCHER)
  add_subdirectory(idistrun)
endif()
add_subdirectory(tour)
