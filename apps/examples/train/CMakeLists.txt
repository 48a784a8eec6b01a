add_executable(train)
idist_target(train)
idist_sources(train .)
target_link_libraries(train PRIVATE idist::training CLI11::CLI11 ZLIB::ZLIB)
# The time goes into LibTorch's kernels, and optimising the templates around them would hold up the first run.
target_compile_options(train PRIVATE $<$<CONFIG:Release>:-Og>)
idist_install_program(train)
