cmake_minimum_required(VERSION 3.25)
project(quadrants CXX)

add_subdirectory(${IDISTRUN_SOURCE} idistrun EXCLUDE_FROM_ALL)
add_executable(quadrants distributed.cpp)
target_link_libraries(quadrants PRIVATE idist::runtime idist::training)
