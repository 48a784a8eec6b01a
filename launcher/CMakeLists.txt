idist_launcher_library(job
  SOURCES binding.cpp command_line.cpp completion.cpp config_file.cpp dry_run.cpp env_file.cpp help.cpp horovod.cpp hosts.cpp
          options.cpp plan.cpp plan_front.cpp plan_output.cpp plan_program.cpp plan_rendezvous.cpp plan_services.cpp
          plan_slurm.cpp settings.cpp text.cpp text_file.cpp worker.cpp
          endpoints.cpp plan_elastic.cpp plan_registry.cpp report_query.cpp slots.cpp)
idist_launcher_library(placement USES job SOURCES carriers.cpp fleet.cpp frames.cpp outcome.cpp reports.cpp)
idist_launcher_library(process
  SOURCES descendants.cpp descriptor.cpp guardian.cpp imports.cpp oom_watch.cpp spawn.cpp spawner.cpp dead_man_switch.cpp)
idist_launcher_library(output SOURCES line_merger.cpp message.cpp stream_text.cpp writer.cpp)
idist_launcher_library(diagnosis SOURCES evidence.cpp finding.cpp last_words.cpp quantities.cpp verdict.cpp)
idist_launcher_library(report USES diagnosis
  SOURCES cause.cpp event_log.cpp history.cpp jobs.cpp labels.cpp markup.cpp page.cpp tables.cpp timeline.cpp
          wording.cpp)
idist_launcher_library(agent USES job placement process output diagnosis report net registry store
  SOURCES agent.cpp carrier.cpp front.cpp front_line.cpp hardware.cpp journal.cpp log_folder.cpp
          carrier_pool.cpp host_discovery.cpp job_store.cpp master_name.cpp open_registry.cpp report_files.cpp
          outlets.cpp preflight.cpp relay.cpp ruling.cpp signal_watch.cpp supervise.cpp take_order.cpp terms.cpp
          stay_behind.cpp this_machine.cpp worker_group.cpp worker_group_ending.cpp worker_start.cpp)

# Input for workers that cannot share the launcher's stdin.
target_sources(idist_placement PRIVATE placement/input.cpp)
target_sources(idist_process PRIVATE process/input_peek.cpp)
target_sources(idist_agent PRIVATE agent/input_source.cpp agent/worker_input.cpp)

# Looking into running workers.
target_sources(idist_job PRIVATE job/status_query.cpp)
target_sources(idist_process PRIVATE process/local_socket.cpp process/symbols.cpp process/vitals.cpp)
target_sources(idist_diagnosis PRIVATE diagnosis/hang.cpp diagnosis/rank_state.cpp diagnosis/stacks.cpp
                                       diagnosis/status.cpp diagnosis/waits.cpp)
target_sources(idist_agent PRIVATE agent/hang_watch.cpp agent/inspection.cpp agent/local_ranks.cpp agent/page_probe.cpp
                                   agent/probe.cpp agent/python_hook.cpp agent/python_probe.cpp agent/status_client.cpp
                                   agent/mpi_watch.cpp agent/survey.cpp)

# torchrun's own options and watchdogs, and srun.
target_sources(idist_job PRIVATE job/plan_srun.cpp job/plan_torchrun.cpp)
target_sources(idist_diagnosis PRIVATE diagnosis/timers.cpp)
target_sources(idist_agent PRIVATE agent/watchdog.cpp)

# --preload.
target_sources(idist_job PRIVATE job/plan_preload.cpp job/preload.cpp)
target_sources(idist_process PRIVATE process/fork_line.cpp)
target_sources(idist_agent PRIVATE agent/fork_server.cpp)

# The Python of the hook and of the fork server becomes part of the binary.
set(embedded "#pragma once\n")
foreach(name sitecustomize hook witness fork_entry fork_hazards fork_heap fork_seeds fork_server fork_watch
             forked_worker)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS agent/python/${name}.py)
  file(READ agent/python/${name}.py source)
  string(APPEND embedded "inline constexpr const char* python_${name} = R\"python(${source})python\";\n")
endforeach()
file(CONFIGURE OUTPUT agent/python_sources.inc CONTENT "@embedded@" @ONLY)
target_include_directories(idist_agent PRIVATE ${PROJECT_BINARY_DIR})
