// Programs whose whole run is the subject of a test: `training_test scenario NAME [WORD...]`.
#pragma once

#include <string>
#include <vector>

int run_scenario(const std::vector<std::string>& words);
