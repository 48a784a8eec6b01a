// --report: reads event logs from files, and makes their page.
#pragma once

#include <string>
#include <vector>

namespace idistrun::report {

// A path of "-" is stdin. Says on stderr what was left out. Throws UsageError for a file that is of no use.
std::string report_on(const std::vector<std::string>& paths);

}  // namespace idistrun::report
