# tests/e2e/library/test_training_library.py runs this on several ranks.
file(GLOB tests CONFIGURE_DEPENDS *_test.cpp)
idist_test_program(training_test main.cpp scenarios.cpp ${tests})
target_link_libraries(training_test PRIVATE idist::training Catch2::Catch2)

foreach(stage single distributed)
  idist_test_program(tutorial_${stage} ${PROJECT_SOURCE_DIR}/docs/examples/tutorial/${stage}.cpp)
  target_link_libraries(tutorial_${stage} PRIVATE idist::runtime idist::training)
endforeach()

# Optimising these would take longer than running them.
foreach(target training_test tutorial_single tutorial_distributed)
  target_compile_options(${target} PRIVATE -O0)
endforeach()
