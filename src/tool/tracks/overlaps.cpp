#include "tool/tracks/overlaps.h"

#include <algorithm>
#include <set>

#include "onepass/calibration/fit/groups.h"
#include "tool/context.h"
#include "tool/tracks/screening.h"

namespace onepass::tool {
namespace {

using Verdict = Comparison::Verdict;
using Pairs = std::vector<std::pair<int32_t, int32_t>>;

class Search {
 public:
  Search(const std::vector<View>& views, const std::vector<int32_t>& known, Report& report)
      : views_(&views), report_(&report), stands_(std::ssize(views)), linked_(std::ssize(views)) {
    for (const int32_t photo : known) {
      linked_.join(photo, known[0]);
    }
  }

  // Follows the photos in order for as long as the camera stands still, and returns a few from each
  // such run. They stand for the rest, so a time-lapse needs one comparison a frame.
  std::vector<int32_t> follow_runs() {
    report_->begin("Looking for a tripod", std::ssize(*views_));
    std::vector<int32_t> chosen;
    std::vector<int32_t> run;
    int32_t anchor = 0;
    for (int32_t photo = 0; photo < std::ssize(*views_); ++photo) {
      report_->advance();
      if (view(photo).size.empty()) {
        continue;
      }
      if (!run.empty() && continues(run.back(), photo, anchor)) {
        stands_.join(photo, run.back());
        linked_.join(photo, run.back());
      } else {
        choose_from(std::exchange(run, {}), chosen);
        anchor = photo;
      }
      run.push_back(photo);
    }
    choose_from(run, chosen);
    std::ranges::sort(chosen);
    return chosen;
  }

  [[nodiscard]] std::vector<int64_t> groups() { return linked_.numbers(); }

  // Compares those that are new and not linked yet. Returns whether any of them overlap.
  bool try_pairs(const Pairs& candidates) {
    Pairs pairs;
    for (const auto& [a, b] : candidates) {
      if (linked_.leader(a) != linked_.leader(b) && tried_.insert(std::minmax(a, b)).second) {
        pairs.emplace_back(std::minmax(a, b));
      }
    }
    if (pairs.empty()) {
      return false;
    }
    report_->begin("Comparing pairs of photos", std::ssize(pairs));
    std::vector<Comparison> results(pairs.size());
    OpenCvThreads().for_each(std::ssize(pairs), 1, [&](int64_t pair) {
      results[pair] = compare(view(pairs[pair].first), view(pairs[pair].second));
      report_->advance();
    });
    bool has_linked = false;
    for (size_t pair = 0; pair < pairs.size(); ++pair) {
      const auto [first, second] = pairs[pair];
      if (results[pair].verdict == Verdict::kUnrelated) {
        continue;
      }
      has_linked = true;
      linked_.join(first, second);
      (results[pair].verdict == Verdict::kStill ? still_ : found_.moved)
          .push_back({first, second, std::move(results[pair].matches)});
    }
    return has_linked;
  }

  Overlaps finish() {
    join_still_pairs();
    const std::vector<int64_t> stands = stands_.numbers();
    found_.stands.resize(stands.size());
    for (int32_t photo = 0; photo < std::ssize(stands); ++photo) {
      found_.stands[stands[photo]].push_back(photo);
    }
    std::erase_if(found_.stands, [](const auto& photos) { return photos.size() < 2; });
    std::erase_if(found_.moved, [&](const MatchedPair& pair) {
      return stands[pair.first] == stands[pair.second];
    });
    return std::move(found_);
  }

 private:
  [[nodiscard]] const View& view(int32_t photo) const { return (*views_)[photo]; }

  // Unless they would chain together photos that have moved, as the steps of a slow pan do.
  void join_still_pairs() {
    calibration::Groups chains = stands_;
    for (const MatchedPair& pair : still_) {
      chains.join(pair.first, pair.second);
    }
    std::set<int64_t> drifting;
    for (const MatchedPair& pair : found_.moved) {
      if (chains.leader(pair.first) == chains.leader(pair.second)) {
        drifting.insert(chains.leader(pair.first));
      }
    }
    for (MatchedPair& pair : still_) {
      if (pair.matches.empty() || !drifting.contains(chains.leader(pair.first))) {
        stands_.join(pair.first, pair.second);
      } else {
        found_.moved.push_back(std::move(pair));
      }
    }
  }

  // Measured against the run's anchor, since a slow pan hardly moves from one frame to the next.
  // The anchor moves on when the light has changed too much to match it.
  bool continues(int32_t last, int32_t photo, int32_t& anchor) {
    if (linked_.leader(last) == linked_.leader(photo) || !grids_agree(view(last), view(photo))) {
      return false;
    }
    Comparison result = compare(view(anchor), view(photo));
    if (result.matches.empty()) {
      if (anchor != last) {
        result = compare(view(last), view(photo));
      }
      anchor = photo;
    }
    return result.verdict == Verdict::kStill;
  }

  // Those with the most features that are neither clipped nor black.
  void choose_from(const std::vector<int32_t>& run, std::vector<int32_t>& chosen) const {
    constexpr size_t kChosen = 3;
    std::vector<std::pair<int64_t, int32_t>> ranking;
    ranking.reserve(run.size());
    for (const int32_t photo : run) {
      const auto has_color = [](const Feature& feature) { return feature.color.has_value(); };
      ranking.emplace_back(-std::ranges::count_if(view(photo).features.points, has_color), photo);
    }
    std::ranges::sort(ranking);
    for (size_t place = 0; place < std::min(kChosen, ranking.size()); ++place) {
      chosen.push_back(ranking[place].second);
    }
  }

  const std::vector<View>* views_;
  Report* report_;
  calibration::Groups stands_, linked_;
  std::set<std::pair<int32_t, int32_t>> tried_;
  std::vector<MatchedPair> still_;
  Overlaps found_;
};

Pairs neighbours_by_name(const std::vector<int32_t>& photos, int64_t reach) {
  Pairs pairs;
  for (int64_t place = 0; place < std::ssize(photos); ++place) {
    for (int64_t other = std::max<int64_t>(place - reach, 0); other < place; ++other) {
      pairs.emplace_back(photos[other], photos[place]);
    }
  }
  return pairs;
}

void add_pairs(const std::vector<std::vector<int32_t>>& partners, Pairs& pairs) {
  for (int32_t photo = 0; photo < std::ssize(partners); ++photo) {
    for (const int32_t partner : partners[photo]) {
      pairs.emplace_back(photo, partner);
    }
  }
}

}  // namespace

Overlaps find_overlaps(const std::vector<View>& views, const std::vector<int32_t>& known,
                       Report& report) {
  constexpr int64_t kFewEnoughForEveryPair = 24;
  constexpr int64_t kByName = 2;
  constexpr size_t kByVote = 10;
  constexpr int kMostRounds = 5;
  Search search(views, known, report);
  const std::vector<int32_t> photos = search.follow_runs();
  if (std::ssize(photos) <= kFewEnoughForEveryPair) {
    search.try_pairs(neighbours_by_name(photos, kFewEnoughForEveryPair));
    return search.finish();
  }
  report.begin("Finding similar photos");
  const FeatureBins bins(views, photos);
  Pairs pairs = neighbours_by_name(photos, kByName);
  // A burst of photos votes only for itself, so later rounds look between the groups found so far.
  for (int round = 0; round < kMostRounds; ++round) {
    add_pairs(bins.likely_partners(search.groups(), kByVote), pairs);
    if (!search.try_pairs(std::exchange(pairs, {}))) {
      break;
    }
  }
  return search.finish();
}

void add_tracks_of_matches(const std::vector<View>& views, const std::vector<MatchedPair>& pairs,
                           std::vector<calibration::FoundTrack>& tracks) {
  std::vector<int64_t> starts{0};
  for (const View& view : views) {
    starts.push_back(starts.back() + std::ssize(view.features.points));
  }
  calibration::Groups groups(starts.back());
  std::vector<bool> is_matched(starts.back());
  for (const MatchedPair& pair : pairs) {
    for (const auto [in_first, in_second] : pair.matches) {
      const int64_t a = starts[pair.first] + in_first;
      const int64_t b = starts[pair.second] + in_second;
      groups.join(a, b);
      is_matched[a] = is_matched[b] = true;
    }
  }
  std::vector<int64_t> track_of_leader(starts.back(), -1);
  for (int64_t feature = 0; const View& view : views) {
    for (const Feature& point : view.features.points) {
      if (point.color && is_matched[feature]) {
        int64_t& track = track_of_leader[groups.leader(feature)];
        if (track < 0) {
          track = std::ssize(tracks);
          tracks.push_back({tracks.size(), {}});
        }
        tracks[track].observations.push_back(*point.color);
      }
      ++feature;
    }
  }
}

}  // namespace onepass::tool
