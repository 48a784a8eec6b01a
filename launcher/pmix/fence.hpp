// A PMIx fence across nodes, through the job's store: every node gives its data, and gets that of all.
#pragma once

#include <cstddef>
#include <functional>
#include <string>

#include "launcher/pmix/helper.hpp"
#include "rendezvous/services/tcpstore/client.hpp"

namespace idistrun::pmix {

// Nodes share a key for about this many ranks. A key for each would cost every node as many requests as there are
// nodes, and one for all would outgrow a value of the store.
inline constexpr int ranks_per_key = 256;

// The most bytes that this node may give.
std::size_t fence_limit(const Layout& layout);

// `name` must differ from that of any other fence in this store.
void fence(services::StoreClient& store, const Layout& layout, const std::string& name, const std::string& data,
           const std::function<void(std::string all)>& done);

}  // namespace idistrun::pmix
