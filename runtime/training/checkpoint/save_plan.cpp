#include "runtime/training/checkpoint/save_plan.hpp"

#include <algorithm>
#include <set>
#include <span>

#include "runtime/training/checkpoint/optimizer_entry.hpp"

namespace idist::detail {
namespace {

struct Offered {
  at::Tensor tensor;
  Role role;
  Fingerprint print;
  std::string key;  // in the file
};

class Planner {
 public:
  Planner(const std::vector<Offer>& offers, bool spreads)
      : offers_(offers), spreads_(spreads), given_bytes_(offers.size()) {}

  SavePlan run() {
    std::set<std::string> names;
    for (const Offer& offer : offers_) {
      plan_.file.random_states.push_back(offer.state.random_states.at(0));
      for (const auto& [name, _] : offer.state.entries) names.insert(name);
    }
    plan_.file.own_entries.resize(offers_.size());
    for (const std::string& name : names) add_object(name);
    return std::move(plan_);
  }

 private:
  std::vector<Offered> offered(std::size_t position, const std::string& name) const {
    const Offer& offer = offers_[position];
    if (!offer.state.entries.contains(name)) return {};
    std::vector<Offered> all;
    for (const auto& [key, tensor] : tensors_of(offer.state.entries.at(name))) {
      const auto& [role, print] = offer.notes.at(name)[all.size()];
      all.push_back({tensor, role, print, role == Role::Shard ? split_shard_key(key)->first : key});
    }
    return all;
  }

  // A tensor with several names is written once.
  at::Tensor record(const std::vector<SavePlan::Part>& parts, const at::Tensor& identity) {
    if (!is_dense(identity)) return identity;
    at::Tensor& record = records_[identity.unsafeGetTensorImpl()];
    if (record.defined()) return record;
    std::vector<std::int64_t> sizes = parts.front().offered.sizes().vec();
    for (const SavePlan::Part& part : std::span(parts).subspan(1)) sizes.at(0) += part.offered.size(0);
    for (const SavePlan::Part& part : parts) given_bytes_[part.position] += part.offered.nbytes();
    record = placeholder(sizes, identity.scalar_type());
    plan_.parts[record.unsafeGetTensorImpl()] = parts;
    return record;
  }

  // `same` are the ranks that have exactly this tensor, or else a shard of it.
  at::Tensor record_of_first(const Offered& first, const std::vector<SavePlan::Part>& same) {
    if (first.role == Role::Shard) return record(same, first.tensor);
    const auto load = [&](const SavePlan::Part& part) { return spreads_ ? given_bytes_[part.position] : 0; };
    return record({*std::ranges::min_element(same, {}, load)}, first.tensor);
  }

  void note_difference(const std::string& name, const Offered& tensor, int position, bool has_counterpart) {
    if (tensor.role == Role::Common) plan_.surprises.try_emplace(name, position);
    if (tensor.role != Role::Replica || !has_counterpart) return;
    if (plan_.drifted.empty()) plan_.drifted_position = position;
    if (plan_.drifted_position == position)
      plan_.drifted.push_back(tensor.key.empty() ? name : name + "." + tensor.key);
  }

  void add_object(const std::string& name) {
    const std::vector<Offered> first = offered(0, name);
    std::map<std::string, std::size_t> index_of;
    std::vector<std::vector<SavePlan::Part>> same;
    for (const Offered& each : first) {
      index_of[each.key] = same.size();
      same.push_back({{0, each.tensor}});
    }
    // For each rank's tensors, the first rank's that stands for it.
    std::vector<std::vector<std::pair<Offered, std::optional<std::size_t>>>> others(offers_.size());
    for (int position = 1; position < std::ssize(offers_); ++position) {
      const bool round_alike = offers_[position].arithmetic == offers_[0].arithmetic;
      for (const Offered& each : offered(position, name)) {
        const auto found = index_of.find(each.key);
        auto& counterpart = others[position].emplace_back(each, std::nullopt).second;
        const Offered* theirs = found == index_of.end() ? nullptr : &first[found->second];
        const bool is_compared = each.role != Role::Shard && each.role != Role::Unchecked;
        if (!theirs || theirs->role != each.role || (is_compared && !agree(each.print, theirs->print, round_alike))) {
          note_difference(name, each, position, theirs != nullptr);
          continue;
        }
        counterpart = found->second;
        const bool is_exact = is_compared && each.print.checksum == theirs->print.checksum;
        if (is_exact || each.role == Role::Shard) same[found->second].push_back({position, each.tensor});
      }
    }

    NamedTensors records;
    for (const Offered& each : first) records.emplace_back(each.key, record_of_first(each, same[records.size()]));
    store(plan_.file.entries, 0, name, records);
    for (int position = 1; position < std::ssize(offers_); ++position) {
      const auto& tensors = others[position];
      const auto has_counterpart = [](const auto& each) { return each.second.has_value(); };
      if (offers_[0].state.entries.contains(name) && tensors.size() == first.size() &&
          std::ranges::all_of(tensors, has_counterpart))
        continue;
      NamedTensors own;
      for (const auto& [each, counterpart] : tensors) {
        own.emplace_back(each.key,
                         counterpart ? records[*counterpart].second : record({{position, each.tensor}}, each.tensor));
      }
      store(plan_.file.own_entries[position], position, name, own);
    }
  }

  void store(SavedState::Entries& entries, int position, const std::string& name, const NamedTensors& records) const {
    const auto found = offers_[position].state.entries.find(name);
    if (found == offers_[position].state.entries.end()) return;
    entries[name] =
        std::holds_alternative<at::Tensor>(found->second) ? SavedState::Entry(records.front().second) : records;
  }

  const std::vector<Offer>& offers_;
  bool spreads_;
  std::vector<std::size_t> given_bytes_;
  std::unordered_map<const void*, at::Tensor> records_;
  SavePlan plan_;
};

}  // namespace

SavePlan plan_save(const std::vector<Offer>& offers, bool spreads) { return Planner(offers, spreads).run(); }

}  // namespace idist::detail
