// Tells any caller on which port a job's store is, from one of a few ports that follow from the job's name.
// Callers send nothing, so another job or program that has one of those ports is neither harmed nor taken for ours.
#pragma once

#include <optional>
#include <string>
#include <thread>

#include "runtime/bootstrap/network.hpp"

namespace idist::detail {

class Beacon {
 public:
  // Listens on loopback if `host` names it, else on all addresses. Throws Error if every port is taken.
  Beacon(const std::string& host, const std::string& name, int store_port);
  Beacon(const Beacon&) = delete;
  Beacon& operator=(const Beacon&) = delete;
  ~Beacon();

  // Nothing if no beacon of that name answers yet.
  static std::optional<int> read(const std::string& host, const std::string& name);

 private:
  Descriptor listener_;
  std::thread thread_;
};

}  // namespace idist::detail
