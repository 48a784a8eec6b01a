#include "launcher/workers/mpi_services.hpp"

#include "launcher/job/mpi_variables.hpp"
#include "launcher/machine/this_machine.hpp"
#include "rendezvous/net/socket_owner.hpp"

namespace idistrun::workers {

MpiServices::MpiServices(const boost::asio::any_io_executor& executor, const job::JobSpec& spec,
                         events::Journal& journal, job::RankAssignment& assignment) {
  pmix::Server::Connect connect;
  if (assignment.launcher_serves_store) {
    connect = [executor, &journal, address = assignment.store_address, port = assignment.store_port] {
      const auto warn = [&journal](const std::string& reason) { journal.warn("PMI " + reason); };
      return services::StoreClient::connect(executor, address, port, warn);
    };
  }
  pmi_ = std::make_shared<services::PmiServer>(
      executor, services::PmiServer::Settings{.node_sizes = assignment.node_sizes,
                                              .node_rank = assignment.node_rank,
                                              .random_name = machine::random_digits(16),
                                              .connect = connect,
                                              .admits = [](auto& caller) { return net::is_owners(caller); }});
  if (job::has_pmi_port(spec, assignment)) assignment.pmi_port = pmi_->listen();
  pmix_ = std::make_shared<pmix::Server>(executor,
                                         pmix::Layout{.name_space = job::pmix_namespace(spec, assignment),
                                                      .folder = spec.open_mpi.folder,
                                                      .hostname = spec.hostname,
                                                      .node_rank = assignment.node_rank,
                                                      .node_sizes = assignment.node_sizes},
                                         connect);
  assignment.pmix_port = pmix_->listen();
}

void MpiServices::start(const pmix::Server::Handlers& handlers) {
  pmi_->start({handlers.began, handlers.aborted});
  pmix_->start(handlers);
}

std::optional<int> MpiServices::waiting_rank() const {
  const auto rank = pmi_->waiting_rank();
  return rank ? rank : pmix_->waiting_rank();
}

services::PmiServer::Fate MpiServices::fate_of(int rank) {
  const auto one = pmi_->fate_of(rank), other = pmix_->fate_of(rank);
  return {one.under_way || other.under_way, one.abort_code ? one.abort_code : other.abort_code};
}

void MpiServices::close() {
  pmi_->close();
  pmix_->close();
}

}  // namespace idistrun::workers
