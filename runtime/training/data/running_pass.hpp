// What the rest of the library needs to know of the passes over data that are under way.
#pragma once

#include <atomic>
#include <idist/group.hpp>
#include <string>
#include <vector>

#include "runtime/training/replicas/fingerprint.hpp"

namespace idist::detail {

class RunningPass {
 public:
  explicit RunningPass(std::vector<int> ranks);
  RunningPass(const RunningPass&) = delete;
  RunningPass& operator=(const RunningPass&) = delete;
  ~RunningPass();

  // Says that all ranks which have a pass of this name under way must have this order.
  void claim_order(const std::string& name, const std::vector<std::size_t>& order);
  // `weight` is as in ErasedBatch.
  void on_batch(double weight);

  static Fingerprints orders();
  // The weight of this rank's loss in `group`: that of the last batch which a running pass has given it, or 1.
  static double weight(const Group& group);

 private:
  std::vector<int> ranks_;
  std::string name_;
  std::uint64_t order_ = 0;
  // Autograd's threads read these.
  std::atomic<double> weight_ = 1;
  std::atomic<std::uint64_t> batch_number_ = 0;  // among those of all passes
};

}  // namespace idist::detail
