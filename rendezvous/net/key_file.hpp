// The user's own secret, ~/.idistrun/key, which the nodes of a job share through the home folder.
#pragma once

#include <string>

namespace idistrun::net {

// Empty if the user has no home folder.
std::string key_file_path();

// Makes the file on first use. Of many nodes that do so at once, all read the same key.
// Throws std::runtime_error, with the cause and the remedies.
std::string read_key_file(const std::string& path);

}  // namespace idistrun::net
