// Which photos are worth comparing. The features of the whole set are sorted into small bins of
// similar ones, and each votes for the photos that hold its likes in the bin. So the work for a
// photo hardly grows with the set.
#pragma once

#include "tool/tracks/comparison.h"

namespace onepass::tool {

class FeatureBins {
 public:
  // Of the views that `photos` lists. They must outlive it.
  FeatureBins(const std::vector<View>& views, const std::vector<int32_t>& photos);

  // For each view, up to `count` that probably overlap it and are in another group. `groups`
  // numbers them from 0. The largest group casts no votes, since the others' find the same pairs.
  [[nodiscard]] std::vector<std::vector<int32_t>> likely_partners(
      const std::vector<int64_t>& groups, size_t count) const;

 private:
  struct Entry {
    int32_t photo, feature;
  };
  using Bin = std::vector<Entry>;
  struct Vote {
    int32_t voter, partner, weight;
  };

  [[nodiscard]] std::vector<Descriptor> descriptors_of(std::span<const Entry> entries) const;
  [[nodiscard]] std::vector<Bin> split(const Bin& bin) const;
  [[nodiscard]] std::vector<Vote> votes_in(Bin bin, const std::vector<int64_t>& groups,
                                           int64_t silent_group) const;

  const std::vector<View>* views_;
  std::vector<Bin> bins_;
};

}  // namespace onepass::tool
