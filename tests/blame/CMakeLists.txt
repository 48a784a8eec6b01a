idist_test_program(faulty faulty.cpp)
target_link_libraries(faulty PRIVATE idist::runtime)
# Its reports must name source lines.
target_compile_options(faulty PRIVATE -O0 -g1)
