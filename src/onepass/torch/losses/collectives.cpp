#include "onepass/torch/losses/collectives.h"

#include <algorithm>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>
#include <vector>

namespace onepass::ops {

int64_t count_ranks(const std::string& group) {
  return c10d::resolve_process_group(group)->getSize();
}

int64_t own_rank(const std::string& group) { return c10d::resolve_process_group(group)->getRank(); }

bool can_send_from_cpu(const std::string& group) {
  return std::ranges::any_of(c10d::resolve_process_group(group)->getDeviceTypes(),
                             &at::Device::is_cpu);
}

void gather_from_ranks(const std::string& group, at::Tensor from_all, at::Tensor own) {
  // torch has renamed this collective.
  const auto gather = [&](auto& ranks) {
    if constexpr (requires { ranks.all_gather_single(from_all, own); }) {
      ranks.all_gather_single(from_all, own)->wait();
    } else {
      ranks._allgather_base(from_all, own)->wait();
    }
  };
  gather(*c10d::resolve_process_group(group));
}

void sum_over_ranks(const std::string& group, const at::Tensor& tensor) {
  std::vector<at::Tensor> tensors{tensor};
  c10d::resolve_process_group(group)->allreduce(tensors)->wait();
}

}  // namespace onepass::ops
