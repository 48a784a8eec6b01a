#include "runtime/backends/call.hpp"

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

std::string dtype_name(at::ScalarType dtype) { return std::string(c10::getDtypeNames(dtype).first); }

std::string describe_data(Encoding encoding, at::ScalarType dtype, c10::IntArrayRef sizes, bool on_device) {
  if (encoding == Encoding::Text) return "text";
  if (encoding == Encoding::Json) return "JSON";
  if (encoding == Encoding::Number) return dtype_name(dtype) + " number";
  std::string lengths;
  for (const std::int64_t size : sizes) {
    lengths.append(lengths.empty() ? "" : ",").append(size == Call::any_length ? "*" : std::to_string(size));
  }
  return dtype_name(dtype) + "[" + lengths + "]" + (on_device ? " on a GPU" : "");
}

std::string describe(const Call& call) {
  if (call.verb == Verb::Meet) return name_of(call.purpose);
  std::string arguments;
  const auto add = [&](std::string_view text) { arguments.append(arguments.empty() ? "" : ", ").append(text); };
  if (call.verb == Verb::NewGroup) add(std::to_string(call.shape[0]) + " ranks, hash " + std::to_string(call.shape[1]));
  if (call.dtype != Call::none) {
    add(describe_data(call.encoding, static_cast<at::ScalarType>(call.dtype), {call.shape.data(), call.axes},
                      call.on_device));
  }
  if (call.op != Call::none) add(Reduction(static_cast<Op>(call.op)).name());
  if (call.root != Call::none) add(std::string(preposition(call.verb)) + " rank " + std::to_string(call.root));
  const std::string text = std::string(verbs.at(static_cast<std::size_t>(call.verb))) + "(" + arguments + ")";
  return call.purpose == Purpose::None ? text : text + " in " + name_of(call.purpose);
}

std::string describe_calls(std::span<const Call> calls, std::span<const int> ranks) {
  std::vector<std::pair<Call, std::vector<int>>> variants;
  for (std::size_t member = 0; member < calls.size(); ++member) {
    auto found = std::ranges::find_if(variants, [&](const auto& variant) { return variant.first == calls[member]; });
    if (found == variants.end()) found = variants.insert(found, {calls[member], {}});
    found->second.push_back(ranks[member]);
  }
  std::string text;
  for (const auto& [call, callers] : variants) text += "\n  " + describe_ranks(callers) + " called " + describe(call);
  return text;
}

}  // namespace idist::detail
