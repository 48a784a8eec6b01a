// Every rank runs every check. A rank's input is a function of its rank, so each can work out alone what is due.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <idist/group.hpp>
#include <source_location>
#include <string>
#include <vector>

namespace suite {

using Shape = std::vector<std::int64_t>;
using Here = std::source_location;

// Where a set of checks runs.
struct Stage {
  idist::Group group;
  c10::Device device;
  std::vector<at::ScalarType> dtypes;
};

enum class Memory { Contiguous, Transposed, WithGaps, Conjugated, RequiringGrad };

struct Form {
  Shape shape;
  Memory memory = Memory::Contiguous;
};

const std::vector<at::ScalarType>& all_dtypes();
// 0-d, empty, strided and plain. The lengths of axis 0 divide by every number of ranks up to 4.
const std::vector<Form>& all_forms();

// Calls `check` for every dtype of the stage in every form, and names both if it throws.
void for_each_tensor(const Stage& stage, const std::function<void(at::ScalarType, const Form&)>& check);

// Arbitrary bit patterns on the CPU, the same wherever the arguments are.
at::Tensor noise(at::ScalarType dtype, const Shape& shape, int seed);
// A copy of `values` that is laid out as `memory` says.
at::Tensor arrange(const at::Tensor& values, Memory memory, c10::Device device);
at::Tensor joined(const std::vector<at::Tensor>& parts);
at::Tensor floats(const std::vector<float>& values);

// These throw std::logic_error, and are counted.
void expect(bool holds, Here here = Here::current());
void expect_same(const at::Tensor& actual, const at::Tensor& expected, Here here = Here::current());
void expect_error(const std::function<void()>& call, const std::string& part, Here here = Here::current());
int checks_so_far();

void check_reductions(const Stage& stage);
void check_movement(const Stage& stage);
void check_messages(const Stage& stage);
void check_sizes(const idist::Group& group);
void check_concurrent_calls(const std::vector<idist::Group>& groups);
void check_values(const idist::Group& group);
void check_one_rank_helpers(const idist::Group& group);
void check_outsiders(const idist::Group& group);
void check_bad_arguments();
void check_process_group(const Stage& stage);

}  // namespace suite
