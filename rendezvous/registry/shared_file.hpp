// The entry as a file that all nodes see. Its format, version 1, is the line "idistrun-registry 1 VERSION", then the
// text.
//
// No flock or fcntl lock is used, since a mount may lack them and a frozen node would keep them. A writer puts its new
// file in a folder of its own, and renames that to FILE+lock, which fails while that folder holds another's file. It
// then checks the entry, and renames its file from there to FILE. So whoever removes a writer's file from the lock
// both frees the lock and makes that writer's last step fail. That is safe at any time.
#pragma once

#include <memory>

#include "rendezvous/registry/registry.hpp"

namespace idistrun::registry {

// A job with a name has a file of its own beside `path`. If `path` is a folder, the files lie in it.
std::unique_ptr<Registry> open_shared_file(const boost::asio::any_io_executor& executor, const std::string& path,
                                           const std::string& job, RegistryTiming timing);

}  // namespace idistrun::registry
