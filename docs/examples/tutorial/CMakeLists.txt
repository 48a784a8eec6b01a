cmake_minimum_required(VERSION 3.25)
project(quadrants CXX)

find_package(idist REQUIRED)
add_executable(quadrants distributed.cpp)
target_link_libraries(quadrants PRIVATE idist::runtime idist::training)
