// Where a rank listens for the ranks of other nodes.
#pragma once

#include <string>
#include <vector>

namespace idist::detail {

// On `interfaces` if there are any, else at `address`.
struct Network {
  std::vector<std::string> interfaces;
  std::string address;
};

}  // namespace idist::detail
