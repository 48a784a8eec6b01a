idist_unit_test(launcher_test
  cluster_test.cpp diagnosis_test.cpp job_test.cpp output_test.cpp placement_test.cpp wire_test.cpp)
target_link_libraries(launcher_test PRIVATE idist_diagnosis idist_job idist_net idist_output idist_placement idist_store)
