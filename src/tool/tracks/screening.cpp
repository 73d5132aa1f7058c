#include "tool/tracks/screening.h"

#include <algorithm>
#include <map>

#include "tool/context.h"

namespace onepass::tool {
namespace {

constexpr size_t kLargestBin = 2000;
constexpr size_t kBranches = 32;
// Of features, whose descriptors are gathered together.
constexpr size_t kBatch = 4096;

// Lloyd's k-means, from evenly spaced samples.
std::vector<Descriptor> centres_of(const std::vector<Descriptor>& samples, size_t count) {
  constexpr int kRounds = 4;
  std::vector<Descriptor> centres(count);
  for (size_t centre = 0; centre < count; ++centre) {
    centres[centre] = samples[centre * samples.size() / count];
  }
  for (int round = 0; round < kRounds; ++round) {
    std::vector<std::array<int, kDescriptorValues>> sums(count);
    std::vector<int> members(count);
    DescriptorTable(centres).measure(samples, [&](int32_t sample, std::span<int16_t> distances) {
      const int32_t centre = take_nearest(distances).place;
      std::ranges::transform(sums[centre], unpacked(samples[sample]), sums[centre].begin(),
                             std::plus());
      ++members[centre];
    });
    for (size_t centre = 0; centre < count; ++centre) {
      if (const int size = members[centre]; size > 0) {
        DescriptorValues mean{};
        std::ranges::transform(sums[centre], mean.begin(),
                               [&](int sum) { return (sum + size / 2) / size; });
        centres[centre] = packed(mean);
      }
    }
  }
  return centres;
}

}  // namespace

FeatureBins::FeatureBins(const std::vector<View>& views, const std::vector<int32_t>& photos)
    : views_(&views) {
  std::vector<Bin> open(1);
  for (const int32_t photo : photos) {
    for (int32_t feature = 0; feature < std::ssize(views[photo].features.points); ++feature) {
      open[0].push_back({photo, feature});
    }
  }
  while (!open.empty()) {
    std::vector<std::vector<Bin>> parts(open.size());
    OpenCvThreads().for_each(std::ssize(open), 1,
                             [&](int64_t bin) { parts[bin] = split(open[bin]); });
    open.clear();
    for (std::vector<Bin>& some : parts) {
      for (Bin& bin : some) {
        (bin.size() > kLargestBin ? open : bins_).push_back(std::move(bin));
      }
    }
  }
}

std::vector<Descriptor> FeatureBins::descriptors_of(std::span<const Entry> entries) const {
  std::vector<Descriptor> descriptors;
  descriptors.reserve(entries.size());
  for (const auto [photo, feature] : entries) {
    descriptors.push_back((*views_)[photo].features.descriptors[feature]);
  }
  return descriptors;
}

std::vector<FeatureBins::Bin> FeatureBins::split(const Bin& bin) const {
  constexpr size_t kSamplesPerBranch = 64;
  if (bin.size() <= kLargestBin) {
    return {bin};
  }
  std::vector<Bin> parts(std::min(kBranches, 2 * bin.size() / kLargestBin));
  Bin samples(kSamplesPerBranch * parts.size());
  for (size_t sample = 0; sample < samples.size(); ++sample) {
    samples[sample] = bin[sample * bin.size() / samples.size()];
  }
  const DescriptorTable centres(centres_of(descriptors_of(samples), parts.size()));
  for (size_t first = 0; first < bin.size(); first += kBatch) {
    const auto some = std::span(bin).subspan(first, std::min(kBatch, bin.size() - first));
    centres.measure(descriptors_of(some), [&](int32_t entry, std::span<int16_t> distances) {
      parts[take_nearest(distances).place].push_back(some[entry]);
    });
  }
  // Features that are nearly all alike, as a logo's are, would never come apart.
  if (std::ranges::any_of(parts,
                          [&](const Bin& part) { return 20 * part.size() > 19 * bin.size(); })) {
    const auto middle = bin.begin() + std::ssize(bin) / 2;
    return {{bin.begin(), middle}, {middle, bin.end()}};
  }
  return parts;
}

std::vector<FeatureBins::Vote> FeatureBins::votes_in(Bin bin, const std::vector<int64_t>& groups,
                                                     int64_t silent_group) const {
  constexpr size_t kNeighbours = 8;
  constexpr float kStandsOut = 0.7F;
  constexpr float kFullWeight = 1000;
  const auto group_of = [&](const Entry& entry) { return groups[entry.photo]; };
  std::ranges::sort(bin, {}, [&](const Entry& entry) {
    return std::tuple(group_of(entry), entry.photo, entry.feature);
  });
  Bin voters = bin;
  std::erase_if(voters, [&](const Entry& entry) { return group_of(entry) == silent_group; });
  std::vector<Vote> votes;
  const auto vote = [&](int32_t voter, std::span<int16_t> distances) {
    const auto own = std::ranges::equal_range(bin, group_of(voters[voter]), {}, group_of);
    std::ranges::fill(distances.subspan(own.begin() - bin.begin(), own.size()), kNoDistance);
    std::array<Nearest, kNeighbours> neighbours{};
    std::ranges::generate(neighbours, [&] { return take_nearest(distances); });
    // A neighbour is worth more the further it stands out from the last, which is usually chance.
    const float chance = neighbours.back().distance;
    for (const auto [place, distance] : neighbours) {
      if (const float lead = kStandsOut - static_cast<float>(distance + 1) / (chance + 1);
          lead > 0) {
        votes.push_back({voters[voter].photo, bin[place].photo, cvCeil(kFullWeight * lead)});
      }
    }
  };
  DescriptorTable(descriptors_of(bin)).measure(descriptors_of(voters), vote);
  return votes;
}

std::vector<std::vector<int32_t>> FeatureBins::likely_partners(const std::vector<int64_t>& groups,
                                                               size_t count) const {
  constexpr size_t kBinsAtOnce = 256;
  std::vector<int64_t> sizes(groups.size());
  for (const int64_t group : groups) {
    ++sizes[group];
  }
  const int64_t largest = std::ranges::max_element(sizes) - sizes.begin();
  const int64_t silent_group = sizes[largest] > 1 ? largest : -1;

  // Each photo's partners with the weight of each vote. Whole numbers add up alike in any order.
  std::vector<std::vector<std::pair<int32_t, int32_t>>> ballots(groups.size());
  for (size_t first = 0; first < bins_.size(); first += kBinsAtOnce) {
    std::vector<std::vector<Vote>> votes(std::min(kBinsAtOnce, bins_.size() - first));
    OpenCvThreads().for_each(std::ssize(votes), 1, [&](int64_t bin) {
      votes[bin] = votes_in(bins_[first + bin], groups, silent_group);
    });
    for (const std::vector<Vote>& some : votes) {
      for (const auto [voter, partner, weight] : some) {
        ballots[voter].emplace_back(partner, weight);
      }
    }
  }
  std::vector<std::vector<int32_t>> partners(groups.size());
  OpenCvThreads().for_each(std::ssize(groups), 1, [&](int64_t photo) {
    std::map<int32_t, int64_t> totals;
    for (const auto& [partner, weight] : ballots[photo]) {
      totals[partner] += weight;
    }
    std::vector<std::pair<int32_t, int64_t>> ranking(totals.begin(), totals.end());
    std::ranges::sort(ranking, {},
                      [](const auto& entry) { return std::pair(-entry.second, entry.first); });
    for (const auto& [partner, total] : std::span(ranking).first(std::min(count, ranking.size()))) {
      partners[photo].push_back(partner);
    }
  });
  return partners;
}

}  // namespace onepass::tool
