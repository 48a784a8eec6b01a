// Finding out whether ranks hold the same tensors, without sending them.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <idist/group.hpp>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

namespace idist::detail {

struct Fingerprint {
  std::uint64_t checksum = 0;
  // Onto a fixed random direction, so two of them differ by about the distance between their tensors.
  double projection = 0;
  // How far rounding may move the projection. With 0, only the checksum counts.
  double tolerance = 0;
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Fingerprint, checksum, projection, tolerance)
using Fingerprints = std::map<std::string, Fingerprint>;

Fingerprint fingerprint(const at::Tensor& tensor, bool allows_rounding = true);

// Ranks with the same one round alike. Others may not, even in the steps of an optimizer.
std::string arithmetic();

bool agree(const Fingerprint& left, const Fingerprint& right, bool round_alike);

// Collective. The names under which this rank and `reference` hold different values; with `or_lacks`, also those that
// only one of the two has.
std::vector<std::string> differing(const Fingerprints& mine, int reference, const Group& group, bool or_lacks = false);

// Collective. The first text that is not empty, with the rank that gave it.
std::optional<std::pair<int, std::string>> first_finding(const std::string& mine, const Group& group);

}  // namespace idist::detail
