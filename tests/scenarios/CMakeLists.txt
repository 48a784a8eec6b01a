idist_unit_test(membership_test elastic_test.cpp membership_test.cpp network.cpp pause_test.cpp policy_test.cpp
                promises_test.cpp schedules_test.cpp simulator.cpp)
target_link_libraries(membership_test PRIVATE idist_launcher)
# Sanitizers make each schedule many times as slow.
if(IDIST_SANITIZE)
  target_compile_definitions(membership_test PRIVATE IDIST_SCHEDULES=60)
else()
  target_compile_definitions(membership_test PRIVATE IDIST_SCHEDULES=10000)
endif()
