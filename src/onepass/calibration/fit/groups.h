// Items that have been joined, directly or through others.
#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

namespace onepass::calibration {

class Groups {
 public:
  explicit Groups(int64_t items) : parents_(items) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  // The same item for all of a group.
  int64_t leader(int64_t item) {
    while (parents_[item] != item) {
      item = parents_[item] = parents_[parents_[item]];
    }
    return item;
  }

  void join(int64_t a, int64_t b) {
    const int64_t leader_of_b = leader(b);
    parents_[leader(a)] = leader_of_b;
  }

 private:
  std::vector<int64_t> parents_;
};

}  // namespace onepass::calibration
