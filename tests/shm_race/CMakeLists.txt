# Needs neither LibTorch nor the library, so that a sanitizer's build has it in seconds.
set(shm ${PROJECT_SOURCE_DIR}/runtime/backends/cpu/shm)
idist_unit_test(shm_race_test race_test.cpp one_mapping.cpp
                ${shm}/heap.cpp ${shm}/node.cpp ${shm}/segment.cpp)
find_package(Threads REQUIRED)
target_link_libraries(shm_race_test PRIVATE Threads::Threads)
