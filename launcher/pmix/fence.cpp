#include "launcher/pmix/fence.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <utility>

#include "rendezvous/services/tcpstore/request.hpp"

namespace idistrun::pmix {

std::size_t fence_limit(const Layout& layout) {
  return services::value_limit / (ranks_per_key + std::ranges::max(layout.node_sizes)) * layout.node_size();
}

// The store takes a connection's requests in order, so each node's data is there before its part in the barrier, and
// the gets wait behind that.
void fence(services::StoreClient& store, const Layout& layout, const std::string& name, const std::string& data,
           const std::function<void(std::string all)>& done) {
  const auto key_of = [&](int node) { return layout.first_rank(node) / ranks_per_key; };
  const int node_count = static_cast<int>(layout.node_sizes.size()), last_key = key_of(node_count - 1);
  if (!data.empty()) store.append(fmt::format("{}/{}", name, key_of(layout.node_rank)), data);
  store.barrier(name, node_count, [] {});
  const auto all = std::make_shared<std::string>();
  for (int key = 0; key <= last_key; ++key) {
    store.get(fmt::format("{}/{}", name, key), [all, done, is_last = key == last_key](const std::string& part) {
      *all += part;
      if (is_last) done(std::move(*all));
    });
  }
}

}  // namespace idistrun::pmix
