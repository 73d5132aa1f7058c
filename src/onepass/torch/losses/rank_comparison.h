// How ranks that share a vocabulary make sure that they were given the same loss.
//
// A collective whose size differs between ranks hangs or aborts, and so does one that a rank never
// reaches. So each call begins with one of a fixed size, whose result every rank reads. A rank that
// cannot go on takes part all the same, with a refusal.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace c10 {
struct Device;
}

namespace onepass::ops {

// Something that must be the same on every rank.
struct RankFact {
  const char* name;  // completes "the ranks have different ..."
  double value;
  bool is_shown = true;  // a checksum would tell the reader nothing
};

// Where a rank's classes lie among all of them. `classes` is 0 if the caller has not said.
struct ShardLayout {
  int64_t own_classes, first_class, classes;
};

// Returns the true layout, or raises the same ValueError on every rank. Every caller lists the same
// facts in the same order.
ShardLayout compare_ranks(const std::string& group, const c10::Device& device, ShardLayout layout,
                          const std::vector<RankFact>& facts);

// How many this thread has begun, which tells a caller whether the others still wait for it.
int64_t rank_comparisons();

// Stands in for compare_ranks, which raises `reason` on the other ranks. `gpu` is this rank's, or
// -1 for the current one. Returns whether every rank refused.
bool refuse_comparison(const std::string& group, int gpu, const std::string& reason);

}  // namespace onepass::ops
