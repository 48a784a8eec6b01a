#include "runtime/core/ledger.hpp"

#include <algorithm>

namespace idist::detail {
namespace {

// In the order of Verb.
constexpr std::array<const char*, 17> verbs = {
    "all_reduce",     "reduce",     "reduce_scatter", "broadcast", "all_gather", "all_gather_into",
    "gather",         "scatter",    "all_to_all",     "barrier",   "new_group",  "one_rank_only",
    "one_rank_first", "initialize", "finalize",       "send",      "recv"};

const char* preposition(Verb verb) {
  if (verb == Verb::Reduce || verb == Verb::Gather || verb == Verb::Send) return "to";
  return verb == Verb::OneRankOnly || verb == Verb::OneRankFirst ? "on" : "from";
}

}  // namespace

Call& Call::of(at::ScalarType type, c10::IntArrayRef sizes, bool gpu) {
  dtype = static_cast<std::int8_t>(type);
  on_gpu = gpu;
  axes = 0;
  for (const std::int64_t size : sizes) {
    if (axes < shape.size()) {
      shape[axes++] = size;
    } else {
      shape.back() *= size;
    }
  }
  return *this;
}

Call& Call::with(Op reduction) {
  op = static_cast<std::int8_t>(reduction);
  return *this;
}

std::uint64_t mix(std::uint64_t hash, std::uint64_t value) {
  // Each step can be undone, so fingerprints that differ once stay different under equal calls.
  hash = (hash ^ value) * 0x9e3779b97f4a7c15 + 1;
  return hash ^ (hash >> 29);
}

Stamp Ledger::append(const Call& call) {
  for (const std::int64_t field :
       std::initializer_list<std::int64_t>{static_cast<int>(call.verb), static_cast<int>(call.encoding), call.dtype,
                                           call.op, call.on_gpu, call.axes, call.root}) {
    fingerprint_ = mix(fingerprint_, field);
  }
  for (const std::int64_t size : call.shape) fingerprint_ = mix(fingerprint_, size);
  if (entries_.size() == capacity) entries_.pop_front();
  entries_.push_back({call, fingerprint_});
  return {call, ++count_};
}

std::string dtype_name(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

std::string describe_data(Encoding encoding, at::ScalarType dtype, c10::IntArrayRef sizes, bool on_gpu) {
  if (encoding == Encoding::Text) return "text";
  if (encoding == Encoding::Json) return "JSON";
  if (encoding == Encoding::Number) return dtype_name(dtype) + " number";
  std::string lengths;
  for (const std::int64_t size : sizes) {
    lengths.append(lengths.empty() ? "" : ",").append(size == Call::any_length ? "*" : std::to_string(size));
  }
  return dtype_name(dtype) + "[" + lengths + "]" + (on_gpu ? " on a GPU" : "");
}

std::string describe(const Call& call) {
  std::string arguments;
  const auto add = [&](std::string_view text) { arguments.append(arguments.empty() ? "" : ", ").append(text); };
  if (call.verb == Verb::NewGroup) add(std::to_string(call.shape[0]) + " ranks, hash " + std::to_string(call.shape[1]));
  if (call.dtype != Call::none) {
    add(describe_data(call.encoding, static_cast<at::ScalarType>(call.dtype), {call.shape.data(), call.axes},
                      call.on_gpu));
  }
  if (call.op != Call::none) add(Reduction(static_cast<Op>(call.op)).name());
  if (call.root != Call::none) add(std::string(preposition(call.verb)) + " rank " + std::to_string(call.root));
  return std::string(verbs.at(static_cast<std::size_t>(call.verb))) + "(" + arguments + ")";
}

std::string describe_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text.append(first == 0 ? "" : ",").append(std::to_string(ranks[first]));
    if (last > first) text.append("-").append(std::to_string(ranks[last]));
  }
  return text;
}

std::string describe_calls(std::span<const Call> calls, std::span<const int> ranks) {
  std::vector<std::pair<Call, std::vector<int>>> factions;
  for (std::size_t member = 0; member < calls.size(); ++member) {
    auto found = std::ranges::find_if(factions, [&](const auto& faction) { return faction.first == calls[member]; });
    if (found == factions.end()) found = factions.insert(found, {calls[member], {}});
    found->second.push_back(ranks[member]);
  }
  std::string text;
  for (const auto& [call, callers] : factions) text += "\n  " + describe_ranks(callers) + " called " + describe(call);
  return text;
}

}  // namespace idist::detail
