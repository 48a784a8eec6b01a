find_package(Catch2 3 REQUIRED)

if(IDIST_BUILD_LAUNCHER)
  add_subdirectory(unit)
  if(NOT IDIST_SANITIZE STREQUAL thread)  # the simulator has one thread
    add_subdirectory(scenarios)
  endif()
  add_subdirectory(fuzz)
endif()
if(IDIST_BUILD_RUNTIME)
  add_subdirectory(conformance)
  add_subdirectory(training)
endif()
