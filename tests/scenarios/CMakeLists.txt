idist_unit_test(membership_test elastic_test.cpp membership_test.cpp network.cpp schedules_test.cpp simulator.cpp)
target_link_libraries(membership_test PRIVATE idist_membership)
# Sanitizers make each schedule some thirty times as slow.
target_compile_definitions(membership_test PRIVATE IDIST_SCHEDULES=$<IF:$<BOOL:${IDIST_SANITIZE}>,200,10000>)
