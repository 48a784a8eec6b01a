// A machine for planning jobs on: two sockets, each with two cores of two threads, and a few files.
#pragma once

#include "launcher/job/machine.hpp"

inline idistrun::job::Machine imagined_machine(const std::string& content_of_any_file = "") {
  using namespace idistrun::cli;
  using namespace idistrun::config;
  using namespace idistrun::job;
  using namespace idistrun::plan;
  std::vector<Cpu> cpus;
  cpus.reserve(8);
  for (int id = 0; id < 8; ++id) {
    cpus.push_back({.id = id, .core = id % 4, .cache = id % 4, .numa_node = id % 4 / 2, .socket = id % 4 / 2});
  }
  return {.environment = {{"PATH", "/bin"}},
          .hostname = "n1",
          .folder = "/project",
          .fresh_id = "fresh",
          .fresh_secret = "secret",
          .lineage = {.has_terminal = true},
          .inspect =
              [](const std::string& path) {
                if (path.starts_with("/bin/")) {
                  return FileFacts{FileFacts::Kind::file, true, std::string("\177ELF\0", 5)};
                }
                return path.ends_with(".py") ? FileFacts{FileFacts::Kind::file} : FileFacts{};
              },
          .read = [=](const std::string& /*path*/, std::size_t limit) { return content_of_any_file.substr(0, limit); },
          .output_of = [=](const std::vector<std::string>& /*command*/) { return content_of_any_file; },
          .imports = [](const std::string& /*path*/) { return std::vector<std::string>(); },
          .has_interface = [](const std::string& name) { return name == "eth0"; },
          .has_address = [](const std::string& address) { return address == "10.0.0.1"; },
          .cpus = [=] { return cpus; },
          .gpus = [](const Environment& /*workers*/) { return std::vector<Device>{{1}, {1}, {0}}; },
          .xpus = [](const Environment& /*workers*/) { return std::vector<Device>(); },
          .tpus = [](const Environment& /*workers*/) { return Tpus(); }};
}
