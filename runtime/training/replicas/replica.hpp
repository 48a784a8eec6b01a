// This rank's copy of a model that several ranks train, and the checks that the copies stay equal: after the averaged
// passes number 1, 2, 4, 8 and so on, and at the end of the job. A Checkpoint compares them too.
#pragma once

#include <idist/error.hpp>
#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "runtime/training/replicas/fingerprint.hpp"
#include "runtime/training/replicas/state.hpp"

namespace idist::detail {

class Replica {
 public:
  // Collective. Throws MismatchError if the ranks' modules differ, and otherwise gives all the first rank's tensors.
  Replica(std::shared_ptr<torch::nn::Module> module, Group group);
  Replica(const Replica&) = delete;
  Replica& operator=(const Replica&) = delete;
  ~Replica();

  // A living one that has the parameter with this TensorImpl, or null.
  static Replica* holding(const void* parameter);

  const torch::nn::Module& module() const { return *module_; }
  const Group& group() const { return group_; }
  // Without those that were allowed to differ when it was wrapped.
  const NamedTensors& parameters() const { return parameters_; }

  // Collective. Inside a backward pass, it also looks at the other tensors that the pass has given a gradient.
  void after_pass();
  // Has the checks start over, since something has happened that a mistake may follow from.
  void check_again_soon();
  // Throws Error if the module trains a parameter that it did not have when it was wrapped.
  void check_no_new_parameters() const;

  // The gradients are weighed once, when they are averaged. So when the weight of this rank's batch changes, those that
  // are waiting are rescaled.
  void follow_weight();

  // It has been updated from gradients that were not averaged, as in local SGD.
  bool trains_locally = false;
  bool has_local_gradients = false;

 private:
  struct LastLook;
  class LastLooks;

  Fingerprints fingerprints() const;
  Fingerprints trained_strays();
  std::int64_t versions() const;
  void take_last_look(bool may_use_devices) const;

  std::shared_ptr<torch::nn::Module> module_;
  Group group_;
  NamedTensors parameters_;
  std::unordered_set<const void*> addresses_;
  double weight_ = 1;
  std::uint64_t passes_ = 0;
  std::int64_t versions_at_last_pass_ = 0;
  // A trained parameter, and its first rows at the last pass.
  std::pair<const NamedTensors::value_type*, at::Tensor> witness_;
  // The other leaves of the last graph that was looked at, with their checksums.
  std::unordered_map<const void*,
                     std::pair<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, std::uint64_t>>
      strays_;
  std::shared_ptr<LastLook> last_look_;
};

// The parameters that must be the same on all members of `group`, each by the address of its TensorImpl.
std::unordered_set<const void*> replicated_parameters(const Group& group);

// `what` is as some_of() gives it.
MismatchError drift_error(const std::string& what, int rank, int other_rank);

}  // namespace idist::detail
