add_executable(tour main.cpp)
idist_target(tour)
target_link_libraries(tour PRIVATE idist::runtime)
