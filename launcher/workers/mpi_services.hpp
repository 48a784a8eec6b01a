// What one generation's workers are served for MPI: PMI-1 for MPICH, and PMIx for Open MPI.
#pragma once

#include <memory>
#include <optional>

#include "launcher/events/journal.hpp"
#include "launcher/job/worker.hpp"
#include "launcher/pmix/server.hpp"

namespace idistrun::workers {

// Its functions are those of both servers.
class MpiServices {
 public:
  // Writes the ports into `assignment`. Throws std::system_error.
  MpiServices(const boost::asio::any_io_executor& executor, const job::JobSpec& spec, events::Journal& journal,
              job::RankAssignment& assignment);

  void add(int rank, int descriptor) { pmi_->add(rank, descriptor); }
  void start(const pmix::Server::Handlers& handlers);
  std::optional<int> waiting_rank() const;
  services::PmiServer::Fate fate_of(int rank);
  void wind_down() { pmix_->wind_down(); }
  void close();

 private:
  std::shared_ptr<services::PmiServer> pmi_;
  std::shared_ptr<pmix::Server> pmix_;
};

}  // namespace idistrun::workers
