#include "runtime/training/checkpoint/saving.hpp"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <malloc.h>

#include <algorithm>
#include <idist/training/checkpoint_error.hpp>
#include <idist/values.hpp>
#include <set>

#include "runtime/supervision/warning.hpp"
#include "runtime/training/checkpoint/capture.hpp"
#include "runtime/training/checkpoint/checkpoint_files.hpp"
#include "runtime/training/parallel/shards.hpp"
#include "runtime/training/replicas/membership.hpp"
#include "runtime/training/replicas/replica.hpp"

namespace idist::detail {
namespace {

using nlohmann::json;

std::vector<std::pair<Role, Fingerprint>> notes_on(const Tracked& tracked, const SavedState::Entry& entry,
                                                   const std::unordered_set<const void*>& replicas,
                                                   const Group& group) {
  const auto* optimizer = std::get_if<torch::optim::Optimizer*>(&tracked.object);
  const Shards* shards = optimizer ? shards_of(**optimizer) : nullptr;
  const NamedTensors tensors = tensors_of(entry);
  const std::vector<at::Tensor> trained = optimizer ? parameters_of(**optimizer) : distinct_tensors(tensors);
  const auto is_replica = [&](const at::Tensor& each) { return replicas.contains(each.unsafeGetTensorImpl()); };
  // A wrapped model's buffers need not be broadcast.
  const bool may_differ =
      tracked.is_per_rank || tracked.may_differ || std::holds_alternative<at::Generator*>(tracked.object) ||
      std::ranges::any_of(trained, is_allowed_to_differ) || (!optimizer && std::ranges::any_of(trained, is_replica));
  std::vector<std::pair<Role, Fingerprint>> notes;
  for (const auto& [key, tensor] : tensors) {
    Role role = may_differ ? Role::Own : Role::Common;
    if (is_replica(tensor) && !tracked.is_per_rank) role = Role::Replica;
    if (is_archive(tracked, key))
      role = std::ranges::all_of(trained, is_replica) && !tracked.is_per_rank ? Role::Unchecked : Role::Own;
    if (shards && split_shard_key(key)) role = have_same_ranks(shards->group(), group) ? Role::Shard : Role::Own;
    const bool is_compared = group.size() > 1 && role != Role::Shard && role != Role::Unchecked;
    notes.emplace_back(role,
                       is_compared ? fingerprint(tensor, /*allows_rounding=*/role == Role::Replica) : Fingerprint());
  }
  return notes;
}

void warn_of_surprises(const SavePlan& plan, const Group& group) {
  static std::set<std::string> told;
  for (const auto& [name, position] : plan.surprises) {
    if (!told.insert(name).second) continue;
    warn(c10::str("'", name, "' differs between rank ", group.ranks().front(), " and rank ", group.ranks()[position],
                  ", so each rank's own is saved; if that is meant, track it with {.per_rank = true}"));
  }
}

// Its storage holds its elements in order from the start.
bool is_plain_record(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.is_contiguous() && tensor.storage_offset() == 0 && !tensor.is_conj() &&
         !tensor.is_neg();
}

at::Tensor plain_copy(const at::Tensor& tensor) { return at::empty(tensor.sizes(), tensor.dtype()).copy_(tensor); }

}  // namespace

std::optional<std::filesystem::path> on_first_rank(const Group& group,
                                                   const std::function<std::optional<std::filesystem::path>()>& find) {
  std::string outcome;
  try {
    if (group.rank() == 0) outcome = "+" + find().value_or("").string();
  } catch (const CheckpointError& error) {
    outcome = std::string("-") + error.what();
  } catch (const std::filesystem::filesystem_error& error) {
    outcome = std::string("-") + error.what();
  }
  outcome = broadcast(outcome, group.ranks().front(), group);
  if (outcome.front() == '-') throw CheckpointError(outcome.substr(1));
  return outcome.size() > 1 ? std::optional<std::filesystem::path>(outcome.substr(1)) : std::nullopt;
}

Saving::Saving(const TrackedObjects& objects, const Group& group, std::int64_t step, std::optional<double> score,
               bool copies) {
  std::unordered_set<const void*> replicas = replicated_parameters(group);
  const SavedState own = capture(objects, replicas);
  std::vector<at::Tensor> dense;
  json offer{{"outline", outline_of(own, dense)}, {"notes", json::object()}, {"arithmetic", arithmetic()}};
  for (const auto& [name, entry] : own.entries)
    offer["notes"][name] = notes_on(objects.at(name), entry, replicas, group);

  const int first = group.ranks().front();
  std::vector<Offer> offers;
  for (const json& each : gather(offer, first, group)) {
    Offer& theirs = offers.emplace_back(Offer{.notes = each["notes"], .arithmetic = each["arithmetic"]});
    theirs.state = from_outline(each["outline"], theirs.dense);
  }
  std::vector<std::vector<std::size_t>> orders;
  if (group.rank() == 0) {
    plan_ = plan_save(offers, copies);
    plan_.file.step = step;
    plan_.file.score = score;
    orders = order_parts(offers);
  }
  const auto [drifted, position] = broadcast(std::pair(some_of(plan_.drifted), plan_.drifted_position), first, group);
  if (!drifted.empty()) throw drift_error(drifted, first, group.ranks()[position]);
  warn_of_surprises(plan_, group);
  // malloc seldom reuses the gaps that tensors leave, so the copies would come on top of those.
  if (copies) ::malloc_trim(0);
  for (const std::size_t number : scatter(orders, first, group)) {
    to_give_.push_back(copies ? plain_copy(dense[number].detach()) : dense[number].detach());
  }
}

std::vector<std::vector<std::size_t>> Saving::order_parts(const std::vector<Offer>& offers) {
  std::unordered_map<const void*, std::size_t> numbers;
  for (const Offer& offer : offers) {
    for (std::size_t number = 0; number < offer.dense.size(); ++number)
      numbers[offer.dense[number].unsafeGetTensorImpl()] = number;
  }
  std::vector<std::vector<std::size_t>> orders(offers.size());
  for (const at::Tensor& record : archive_.emplace(plan_.file).records()) {
    const auto parts = plan_.parts.find(record.unsafeGetTensorImpl());
    if (parts == plan_.parts.end()) continue;
    std::erase_if(parts->second, [](const SavePlan::Part& part) { return part.offered.numel() == 0; });
    for (const auto& [position, offered] : parts->second)
      orders[position].push_back(numbers.at(offered.unsafeGetTensorImpl()));
  }
  return orders;
}

at::Tensor Saving::assemble(const at::Tensor& record, const Group& group) {
  const auto parts = plan_.parts.find(record.unsafeGetTensorImpl());
  if (parts == plan_.parts.end()) return record;
  const auto take_own = [&] {
    at::Tensor own = std::move(to_give_.front());
    to_give_.pop_front();
    return own;
  };
  if (parts->second.size() == 1 && parts->second.front().position == 0 && is_plain_record(to_give_.front()))
    return take_own();
  const auto bytes = static_cast<std::int64_t>(record.nbytes());
  if (!room_.defined() || room_.numel() < bytes) room_ = at::empty({bytes}, at::kByte);
  at::Tensor whole = at::from_blob(room_.data_ptr(), {record.numel()}, record.dtype());
  std::int64_t offset = 0;
  for (const auto& [position, offered] : parts->second) {
    const at::Tensor part =
        whole.narrow(0, std::exchange(offset, offset + offered.numel()), offered.numel()).view(offered.sizes());
    if (position == 0) {
      part.copy_(take_own());
    } else {
      recv(part, group.ranks()[position], library_tag, group);
    }
  }
  return whole;
}

void Saving::write(const std::filesystem::path& path, const Group& group, const std::function<void()>& then) {
  const PurposeScope scope(Purpose::Save);
  for (; group.rank() > 0 && !to_give_.empty(); to_give_.pop_front()) {
    send(to_give_.front().cpu(), group.ranks().front(), library_tag, group);
  }
  on_first_rank(group, [&] {
    write_sealed(path, [&](const ByteSink& sink) {
      archive_->write(sink, [&](const at::Tensor& record) { return assemble(record, group); });
    });
    then();
    return std::nullopt;
  });
}

void BackgroundSave::start(const Group& group, std::function<void(const Group&)> write) {
  if (!side_) side_ = side_group(group);
  writing_ = std::async(std::launch::async, [side = *side_, write = std::move(write)]() mutable {
    try {
      std::exchange(write, nullptr)(side);
    } catch (const CheckpointError& error) {
      // It may be hours until the program next asks.
      if (side.rank() == 0) warn(error.what());
      throw;
    }
  });
}

void BackgroundSave::wait() {
  if (writing_.valid()) writing_.get();
}

}  // namespace idist::detail
