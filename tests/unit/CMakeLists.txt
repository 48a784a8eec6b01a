idist_unit_test(launcher_test
  alarm_test.cpp cluster_test.cpp control_test.cpp diagnosis_test.cpp fleet_test.cpp hang_test.cpp job_test.cpp
  output_test.cpp pmix_test.cpp registry_test.cpp report_test.cpp restart_policy_test.cpp stacks_test.cpp
  status_rounds_test.cpp straggler_test.cpp wire_test.cpp)
target_link_libraries(launcher_test PRIVATE idist_launcher)

idist_test_program(registry_client registry_client.cpp)
target_link_libraries(registry_client PRIVATE idist_launcher)
