idist_launcher_library(job
  SOURCES binding.cpp command_line.cpp completion.cpp config_file.cpp dry_run.cpp options.cpp plan.cpp plan_output.cpp
          plan_program.cpp plan_rendezvous.cpp settings.cpp text.cpp worker.cpp)
