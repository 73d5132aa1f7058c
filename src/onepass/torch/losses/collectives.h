// What the losses need of torch's process groups, which they know by name.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>

namespace onepass::ops {

int64_t count_ranks(const std::string& group);
int64_t own_rank(const std::string& group);
bool can_send_from_cpu(const std::string& group);

void gather_from_ranks(const std::string& group, at::Tensor from_all, at::Tensor own);
void sum_over_ranks(const std::string& group, const at::Tensor& tensor);

}  // namespace onepass::ops
