// A front's carriers, by the numbers that its Fleet gives them. srun is number 0.
#pragma once

#include <map>

#include "launcher/process/descendants.hpp"
#include "launcher/remote/remote_process.hpp"

namespace idistrun::remote {

// Must live as long as the event loop runs.
class CarrierPool {
 public:
  struct Handlers {
    std::function<void(int carrier, const control::Whereabouts& whereabouts)> ready;
    std::function<void(int carrier, const control::Report& report)> report;
    // After all its reports. `errors` is what it wrote before it had an order.
    std::function<void(int carrier, int code, const std::string& errors)> ended;
  };

  CarrierPool(const boost::asio::any_io_executor& executor, output::Outlets& outlets, const job::FrontSpec& spec,
              const std::string& version, rlimit open_files, Handlers handlers);

  // Both throw std::system_error.
  void start_srun();
  void call(int carrier, const job::FrontSpec::Node& node);

  void send_order(int carrier, job::Order order);
  void send(int carrier, const control::Frame& frame);
  void send_to_ordered(const control::Frame& frame);
  void beat();
  void expect_end();

  void drop(int carrier);
  void kill_all();
  // Kills the logins, and lets the others end by themselves.
  void hang_up();

  void take(const process::Exit& exit);
  bool is_empty() const { return alive_.empty(); }

 private:
  void kill(int carrier);
  void carry(int carrier, std::vector<std::string> words, const std::string& executable,
             const cli::Environment& environment);

  const job::FrontSpec& spec_;
  rlimit open_files_;
  Handlers handlers_;
  control::Binary binary_;
  std::string script_;
  Carrier::Site site_;
  std::map<int, std::unique_ptr<Carrier>> alive_;
  std::map<pid_t, int> unreaped_;
  // Their last handlers may still be queued, so each lives until the second beat after its end.
  std::vector<std::unique_ptr<Carrier>> just_ended_, long_ended_;
};

std::string own_path();

}  // namespace idistrun::remote
