add_subdirectory(tour)
