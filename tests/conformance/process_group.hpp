// Calls through c10d for the scenarios, which do not include its headers. Each returns a function that sums.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>

namespace suite {

// Holds on to idist::process_group(), and waits on futures as DDP does.
std::function<float(float)> sum_through_process_group();
void start_sum_and_forget(const at::Tensor& tensor);
// Makes a group and hands it to idist::sync().
std::function<float(float)> adopt_own_group(const std::string& file, int rank, int size);

}  // namespace suite
