idist_launcher_library(job
  SOURCES binding.cpp command_line.cpp completion.cpp config_file.cpp dry_run.cpp env_file.cpp horovod.cpp hosts.cpp
          options.cpp plan.cpp plan_front.cpp plan_output.cpp plan_program.cpp plan_rendezvous.cpp plan_services.cpp
          plan_slurm.cpp settings.cpp text.cpp text_file.cpp worker.cpp
          endpoints.cpp plan_registry.cpp)
idist_launcher_library(placement USES job SOURCES carriers.cpp frames.cpp outcome.cpp reports.cpp)
idist_launcher_library(process
  SOURCES descendants.cpp descriptor.cpp fan_out.cpp guardian.cpp imports.cpp oom_watch.cpp spawn.cpp)
idist_launcher_library(output SOURCES line_merger.cpp message.cpp stream_text.cpp writer.cpp)
idist_launcher_library(diagnosis SOURCES evidence.cpp finding.cpp last_words.cpp verdict.cpp)
idist_launcher_library(agent USES job placement process output diagnosis net registry store
  SOURCES agent.cpp carrier.cpp front.cpp front_input.cpp front_line.cpp hardware.cpp journal.cpp log_folder.cpp
          open_registry.cpp
          outlets.cpp preflight.cpp relay.cpp ruling.cpp signal_watch.cpp supervise.cpp take_order.cpp terms.cpp
          this_machine.cpp worker_group.cpp worker_start.cpp)
