// The form of the launcher's own messages. Control characters are escaped, since much of their text is a worker's or
// another node's, and must not drive the user's terminal.
#pragma once

#include <string>
#include <string_view>

namespace idistrun::output {

// With newlines escaped too.
std::string one_line(std::string_view text);

// Puts "idistrun: " before each line that is not indented, and ends with a newline.
std::string message_lines(std::string_view text, bool highlight = false);

// One line straight to stderr, for when no job is running.
void complain(std::string_view text);

}  // namespace idistrun::output
