find_package(Catch2 3 REQUIRED)
if(IDIST_BUILD_RUNTIME)
  add_subdirectory(training)
endif()
