#include "runtime/training/data/running_pass.hpp"

#include "runtime/training/replicas/living.hpp"
#include "runtime/training/replicas/replica.hpp"

namespace idist::detail {
namespace {

void announce_weight() {
  Living<Replica>::each([](Replica& replica) { replica.follow_weight(); });
}

}  // namespace

RunningPass::RunningPass(std::vector<int> ranks) : ranks_(std::move(ranks)) { Living<RunningPass>::add(this); }

RunningPass::~RunningPass() {
  Living<RunningPass>::remove(this);
  announce_weight();
}

void RunningPass::claim_order(const std::string& name, const std::vector<std::size_t>& order) {
  name_ = c10::str(name, " on ", ranks_.size(), " ranks from rank ", ranks_.front());
  order_ = std::hash<std::string_view>()({reinterpret_cast<const char*>(order.data()), order.size() * sizeof order[0]});
}

void RunningPass::on_batch(double weight) {
  static std::atomic<std::uint64_t> batches;
  weight_ = weight;
  batch_number_ = ++batches;
  announce_weight();
}

Fingerprints RunningPass::orders() {
  Fingerprints prints;
  // Of passes with one name, an earlier one may have been broken off on some ranks only.
  std::map<std::string, std::uint64_t> last_batches;
  Living<RunningPass>::each([&](const RunningPass& pass) {
    if (pass.name_.empty() || pass.batch_number_ < last_batches[pass.name_]) return;
    last_batches[pass.name_] = pass.batch_number_;
    prints[pass.name_].checksum = pass.order_;
  });
  return prints;
}

double RunningPass::weight(const Group& group) {
  std::pair<std::uint64_t, double> last{0, 1};
  Living<RunningPass>::each([&](const RunningPass& pass) {
    if (pass.batch_number_ > last.first && pass.ranks_ == group.ranks()) last = {pass.batch_number_, pass.weight_};
  });
  return last.second;
}

}  // namespace idist::detail
