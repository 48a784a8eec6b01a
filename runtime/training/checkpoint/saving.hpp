// Bringing the ranks' tracked objects into one file, a tensor at a time.
#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <future>

#include "runtime/collectives/extension.hpp"
#include "runtime/training/checkpoint/archive.hpp"
#include "runtime/training/checkpoint/save_plan.hpp"

namespace idist::detail {

// Runs `find` on the group's first rank. All ranks return its path, or throw its CheckpointError.
std::optional<std::filesystem::path> on_first_rank(const Group& group,
                                                   const std::function<std::optional<std::filesystem::path>()>& find);

class Saving {
 public:
  // Collective. Throws MismatchError if replicas differ. With `copies`, the objects may change once this returns.
  Saving(const TrackedObjects& objects, const Group& group, std::int64_t step, std::optional<double> score,
         bool copies);

  // Collective in a group of the same ranks. The first one calls `then` once the file is on disk.
  void write(const std::filesystem::path& path, const Group& group, const std::function<void()>& then);

 private:
  // Returns, for each rank, the numbers of the tensors that it is to give, in order.
  std::vector<std::vector<std::size_t>> order_parts(const std::vector<Offer>& offers);
  at::Tensor assemble(const at::Tensor& record, const Group& group);

  std::deque<at::Tensor> to_give_;
  // On the first rank.
  SavePlan plan_;
  std::optional<ArchiveWriter> archive_;
  at::Tensor room_;  // Records are assembled here, one after the other.
};

// A group's save that is under way in the background. It has one at a time.
class BackgroundSave final : public Attachment {
 public:
  // Collective.
  void start(const Group& group, std::function<void(const Group&)> write);
  // Throws what the writing threw, once.
  void wait();

 private:
  void conclude(const Group& /*group*/, bool /*may_use_devices*/) override { wait(); }

  std::optional<Group> side_;
  std::future<void> writing_;
};

}  // namespace idist::detail
