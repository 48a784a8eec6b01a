list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/scripts/cmake)
find_package(LibTorch 2.8 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED GLOBAL)

# Shared, so that a process has one context however many of its libraries use it.
add_library(idist_runtime SHARED
  core/agent_link.cpp
  core/announcement.cpp
  core/beacon.cpp
  core/backend_choice.cpp
  core/buffers.cpp
  core/channel.cpp
  core/collectives.cpp
  core/communicator.cpp
  core/context.cpp
  core/failure.cpp
  core/job.cpp
  core/json.cpp
  core/ledger.cpp
  core/meeting.cpp
  core/messages.cpp
  core/movement.cpp
  core/network.cpp
  core/one_rank.cpp
  core/op.cpp
  core/parallel.cpp
  core/placement.cpp
  core/process_group.cpp
  core/reductions.cpp
  core/relaunch.cpp
  core/stall_watch.cpp
  core/stamps.cpp
  core/stop_request.cpp
  core/work.cpp)
add_library(idist::runtime ALIAS idist_runtime)
idist_target(idist_runtime)
set_target_properties(idist_runtime PROPERTIES OUTPUT_NAME idist EXPORT_NAME runtime)
target_include_directories(idist_runtime PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(idist_runtime PUBLIC cxx_std_20)
target_link_libraries(idist_runtime PUBLIC LibTorch::LibTorch nlohmann_json::nlohmann_json PRIVATE ${CMAKE_DL_LIBS})
target_link_options(idist_runtime PRIVATE LINKER:--no-undefined)

include(backends/backends.cmake)

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/training/CMakeLists.txt)
  add_subdirectory(training)
endif()
