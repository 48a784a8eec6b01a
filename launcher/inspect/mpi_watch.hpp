// MPI_Init waits for every rank, for ever. This says so when that takes long, and fails the job when it cannot end.
#pragma once

#include "launcher/inspect/survey.hpp"

namespace idistrun::inspect {

// Must live as long as the event loop runs.
class MpiWatch {
 public:
  MpiWatch(const boost::asio::any_io_executor& executor, events::Journal& journal, workers::WorkerGroup& workers,
           Survey& survey);

  // A process on this node has just called MPI_Init.
  void watch();

 private:
  void look();
  void judge(const diagnosis::Snapshot& job);
  void fail(int rank, const std::string& what);

  events::Journal& journal_;
  workers::WorkerGroup& workers_;
  Survey& survey_;
  net::Alarm alarm_;
  net::Alarm::Time began_;
  bool has_warned_ = false;
};

}  // namespace idistrun::inspect
