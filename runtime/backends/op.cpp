// The names of the reductions.
#include <algorithm>
#include <array>
#include <cctype>
#include <idist/error.hpp>
#include <idist/op.hpp>

namespace idist {
namespace {

// In the order of Op.
constexpr std::array<std::string_view, 9> names = {"sum", "product", "min",     "max",   "and",
                                                   "or",  "xor",     "average", "adasum"};

Op op_named(std::string_view name) {
  std::string lower(name);
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  if (lower == "avg" || lower == "mean") return Op::Average;
  if (const auto* found = std::ranges::find(names, lower); found != names.end()) {
    return static_cast<Op>(found - names.begin());
  }
  std::string message = "unknown reduction '" + std::string(name) + "'; the names are";
  for (const std::string_view known : names) message.append(known == names.front() ? " " : ", ").append(known);
  throw Error(message);
}

}  // namespace

Reduction::Reduction(std::string_view name) : op_(op_named(name)) {}

std::string_view Reduction::name() const { return names.at(static_cast<std::size_t>(op_)); }

}  // namespace idist
