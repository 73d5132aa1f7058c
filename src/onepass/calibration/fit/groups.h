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

  // Each item's group, counted from 0 in the order of their first items.
  std::vector<int64_t> numbers() {
    std::vector<int64_t> numbers(parents_.size(), -1);
    int64_t count = 0;
    for (int64_t item = 0; item < std::ssize(numbers); ++item) {
      int64_t& number = numbers[leader(item)];
      number = number < 0 ? count++ : number;
      numbers[item] = number;
    }
    return numbers;
  }

 private:
  std::vector<int64_t> parents_;
};

}  // namespace onepass::calibration
