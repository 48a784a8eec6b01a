idist_launcher_library(job
  SOURCES binding.cpp command_line.cpp completion.cpp config_file.cpp dry_run.cpp options.cpp plan.cpp plan_output.cpp
          plan_program.cpp plan_rendezvous.cpp settings.cpp text.cpp worker.cpp)
idist_launcher_library(process SOURCES descendants.cpp descriptor.cpp fan_out.cpp guardian.cpp oom_watch.cpp spawn.cpp)
idist_launcher_library(output SOURCES line_merger.cpp message.cpp stream_text.cpp writer.cpp)
idist_launcher_library(diagnosis SOURCES evidence.cpp finding.cpp last_words.cpp verdict.cpp)
idist_launcher_library(agent USES job process output diagnosis net store
  SOURCES agent.cpp hardware.cpp journal.cpp log_folder.cpp outlets.cpp relay.cpp ruling.cpp signal_watch.cpp
          supervise.cpp terms.cpp this_machine.cpp worker_group.cpp worker_start.cpp)
