idist_test_program(idist-load crowd.cpp main.cpp store_clients.cpp)
target_link_libraries(idist-load PRIVATE idist_launcher)
target_link_options(idist-load PRIVATE LINKER:--gc-sections)
add_dependencies(benchmarks idist-load)
