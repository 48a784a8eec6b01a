# Somebody else's project. It fetches idist if IDIST_URL is set, and else finds an installed one.
cmake_minimum_required(VERSION 3.25)
project(outside CXX)

if(IDIST_URL)
  include(FetchContent)
  FetchContent_Declare(idist GIT_REPOSITORY ${IDIST_URL} GIT_TAG ${IDIST_TAG})
  FetchContent_MakeAvailable(idist)
else()
  find_package(idist 0.1 REQUIRED)
  find_package(idist REQUIRED) # as a second folder of a project would
endif()

add_executable(outside main.cpp)
target_link_libraries(outside PRIVATE idist::runtime idist::training)
if(NOT IDIST_BUILD_EXAMPLES)
  add_custom_target(train) # the name is free
endif()
