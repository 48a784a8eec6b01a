// The names of the reductions.
#include <c10/util/StringUtil.h>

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

}  // namespace

Reduction::Reduction(std::string_view name) {
  std::string lower(name);
  std::ranges::transform(lower, lower.begin(), [](unsigned char letter) { return std::tolower(letter); });
  const auto* found = std::ranges::find(names, lower == "avg" || lower == "mean" ? "average" : lower);
  if (found == names.end())
    throw Error(c10::str("unknown reduction '", name, "'; the names are ", c10::Join(", ", names)));
  op_ = static_cast<Op>(found - names.begin());
}

std::string_view Reduction::name() const { return names.at(static_cast<std::size_t>(op_)); }

}  // namespace idist
