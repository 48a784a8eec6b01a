# Needs neither LibTorch nor the library, so that a sanitizer's build has it in seconds.
set(cpu ${PROJECT_SOURCE_DIR}/runtime/backends/cpu)
file(GLOB between_members CONFIGURE_DEPENDS ${cpu}/mesh/*.cpp ${cpu}/internode/*.cpp)
idist_unit_test(shm_race_test race_test.cpp one_mapping.cpp mailbox_test.cpp schedule_test.cpp transport_test.cpp
                tsan_suppressions.cpp ${cpu}/shm/heap.cpp ${cpu}/shm/node.cpp ${cpu}/shm/segment.cpp ${between_members})
find_package(Threads REQUIRED)
target_link_libraries(shm_race_test PRIVATE Threads::Threads)
