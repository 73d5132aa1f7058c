#include "tool/tracks/features.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <opencv2/calib3d.hpp>
#include <opencv2/features2d.hpp>
#include <opencv2/flann.hpp>
#include <opencv2/imgproc.hpp>
#include <set>

#include "onepass/calibration/fit/groups.h"
#include "onepass/calibration/fit/median.h"
#include "onepass/calibration/look.h"
#include "tool/context.h"

namespace onepass::tool {
namespace {

constexpr int kLongestSide = 1200;
constexpr int kShortestSide = 16;
constexpr size_t kMostFeatures = 3000;
constexpr int kFewestMatches = 16;

// Grey bytes whose contrast does not depend on the exposure.
cv::Mat picture_to_search(const cv::Mat& pixels, cv::Size size) {
  cv::Mat grey;
  cv::resize(pixels, grey, size, 0, 0, cv::INTER_AREA);
  if (grey.channels() == 3) {
    cv::cvtColor(grey, grey, cv::COLOR_RGB2GRAY);
  }
  grey.convertTo(grey, CV_32F);
  if (pixels.depth() == CV_32F) {
    cv::patchNaNs(grey);
    cv::pow(cv::max(grey, 0), 1 / calibration::kUsualGamma, grey);
  }
  std::vector<float> values(grey.begin<float>(), grey.end<float>());
  const auto bright = values.end() - 1 - std::ssize(values) / 100;
  std::ranges::nth_element(values, bright);
  grey.convertTo(grey, CV_8U, *bright > 0 ? 240 / *bright : 1);
  return grey;
}

// Takes turns among the parts of the frame: vignetting shows at the rim, where contrast is lowest.
std::vector<cv::KeyPoint> spread_out(std::vector<cv::KeyPoint> points, cv::Size size) {
  constexpr int kCellsAlong = 8;
  std::ranges::sort(points, {}, [](const cv::KeyPoint& point) {
    return std::tuple(-point.response, point.pt.x, point.pt.y, point.angle);
  });
  cv::Matx<int, kCellsAlong, kCellsAlong> taken;
  for (cv::KeyPoint& point : points) {
    point.class_id = taken(cvFloor(point.pt.y) * kCellsAlong / size.height,
                           cvFloor(point.pt.x) * kCellsAlong / size.width)++;
  }
  std::ranges::sort(points, {}, [](const cv::KeyPoint& point) {
    return std::tuple(point.class_id, -point.response, point.pt.x, point.pt.y, point.angle);
  });
  points.resize(std::min(points.size(), kMostFeatures));
  return points;
}

// Approximate nearest neighbours, the same on every run.
class DescriptorIndex {
 public:
  explicit DescriptorIndex(const cv::Mat& descriptors) {
    descriptors.convertTo(data_, CV_32F);
    cv::theRNG() = cv::RNG();
    index_.build(data_, cv::flann::KDTreeIndexParams(4));
  }

  struct Neighbours {
    cv::Mat_<int> rows;
    cv::Mat_<float> squared_distances;
  };

  Neighbours nearest(const cv::Mat& descriptors, int count) {
    Neighbours found;
    index_.knnSearch(cv::Mat_<float>(descriptors), found.rows, found.squared_distances, count,
                     cv::flann::SearchParams(48));
    return found;
  }

 private:
  cv::Mat data_;
  cv::flann::Index index_;
};

bool can_match(const Features& photo) { return photo.descriptors.rows >= kFewestMatches; }

// For each photo, the earlier ones that it may overlap: its neighbours by name, and those that hold
// the most features like its strongest. Trying every pair would take hours for a thousand.
std::vector<std::set<int32_t>> likely_partners(const std::vector<Features>& photos) {
  constexpr int kVoters = 500;
  constexpr int kVotesEach = 6;
  constexpr size_t kByVote = 12;
  const auto count = static_cast<int32_t>(photos.size());
  const int32_t by_name = count <= 24 ? count : 3;
  std::vector<std::set<int32_t>> partners(count);
  cv::Mat voters;
  std::vector<int32_t> owners;
  const auto strongest = [&](int32_t photo) {
    const cv::Mat& all = photos[photo].descriptors;
    return all.rowRange(0, std::min(all.rows, kVoters));
  };
  for (int32_t photo = 0; photo < count; ++photo) {
    for (int32_t other = std::max(0, photo - by_name); other < photo; ++other) {
      partners[photo].insert(other);
    }
    if (by_name < count && can_match(photos[photo])) {
      voters.push_back(strongest(photo));
      owners.resize(voters.rows, photo);
    }
  }
  if (voters.empty()) {
    return partners;
  }
  DescriptorIndex index(voters);
  std::vector<std::vector<int32_t>> rankings(count);
  OpenCvThreads().for_each(count, 1, [&](int64_t photo) {
    if (!can_match(photos[photo])) {
      return;
    }
    const auto [rows, distances] =
        index.nearest(strongest(static_cast<int32_t>(photo)), kVotesEach);
    std::vector<float> votes(count);
    for (int voter = 0; voter < rows.rows; ++voter) {
      for (int rank = 0; rank < kVotesEach; ++rank) {
        // Worth more the further it stands out from the last, which is usually chance.
        votes[owners[rows(voter, rank)]] +=
            distances(voter, kVotesEach - 1) - distances(voter, rank);
      }
    }
    votes[photo] = -1;
    std::vector<int32_t>& ranking = rankings[photo];
    ranking.resize(count);
    std::iota(ranking.begin(), ranking.end(), 0);
    std::ranges::sort(ranking, {}, [&](int32_t other) { return std::pair(-votes[other], other); });
    ranking.resize(kByVote);
  });
  for (int32_t photo = 0; photo < count; ++photo) {
    for (const int32_t other : rankings[photo]) {
      partners[std::max(photo, other)].insert(std::min(photo, other));
    }
  }
  return partners;
}

// Lowe's ratio test, and then the best claim on each feature.
std::vector<std::pair<int, int>> distinct_matches(const Features& first, DescriptorIndex& second) {
  constexpr float kRatio = 0.75F;
  const auto [rows, distances] = second.nearest(first.descriptors, 2);
  std::map<int, int> claims;
  for (int feature = 0; feature < rows.rows; ++feature) {
    if (distances(feature, 0) < kRatio * kRatio * distances(feature, 1)) {
      int& claim = claims.emplace(rows(feature, 0), feature).first->second;
      claim = distances(feature, 0) < distances(claim, 0) ? feature : claim;
    }
  }
  std::vector<std::pair<int, int>> matches;
  matches.reserve(claims.size());
  for (const auto& [in_second, in_first] : claims) {
    matches.emplace_back(in_first, in_second);
  }
  return matches;
}

// A homography explains a panorama or flat ground, and is the stricter test. Epipolar geometry can
// be bent to fit a few chance matches, so it has to explain many more.
void keep_consistent(const Features& first, const Features& second, PairMatches& pair) {
  std::vector<cv::Point2f> from;
  std::vector<cv::Point2f> to;
  for (const auto& [in_first, in_second] : pair.matches) {
    from.push_back(first.places[in_first]);
    to.push_back(second.places[in_second]);
  }
  std::vector<uint8_t> on_plane;
  std::vector<uint8_t> in_depth;
  if (from.size() >= kFewestMatches) {
    cv::findHomography(from, to, cv::RANSAC, 3, on_plane, 500);
  }
  const auto count = [](const std::vector<uint8_t>& mask) {
    return static_cast<size_t>(std::ranges::count(mask, 1));
  };
  const size_t needed_in_depth = count(on_plane) * 5 / 4 + kFewestMatches;
  if (from.size() > needed_in_depth) {
    cv::findFundamentalMat(from, to, cv::FM_RANSAC, 1.5, 0.99, in_depth);
  }
  const auto& fits = count(in_depth) > needed_in_depth ? in_depth : on_plane;
  std::vector<std::pair<int, int>> kept;
  std::vector<float> moves;
  for (size_t match = 0; match < fits.size() && count(fits) >= kFewestMatches; ++match) {
    if (fits[match] != 0) {
      kept.push_back(pair.matches[match]);
      moves.push_back(static_cast<float>(cv::norm(from[match] - to[match])));
    }
  }
  pair.matches = std::move(kept);
  pair.has_moved = !moves.empty() && calibration::median(moves) > 1;
}

}  // namespace

Features find_features(const Photo& photo, const Patches& patches) {
  constexpr double kLeastContrast = 0.02;
  const cv::Size2f full = patches.size();
  const float shrink = std::max(1.0F, std::max(full.width, full.height) / kLongestSide);
  const cv::Size size(cvRound(full.width / shrink), cvRound(full.height / shrink));
  Features features;
  if (std::min(size.width, size.height) < kShortestSide) {
    return features;
  }
  const cv::Mat picture = picture_to_search(photo.pixels, size);
  std::vector<cv::KeyPoint> points;
  const auto sift = cv::SIFT::create(0, 3, kLeastContrast, 10, 1.6, CV_8U);
  sift->detect(picture, points);
  points = spread_out(std::move(points), size);
  if (points.empty()) {
    return features;
  }
  sift->compute(picture, points, features.descriptors);
  for (const cv::KeyPoint& point : points) {
    // OpenCV's SIFT reports places a quarter of a pixel too far down and right.
    const cv::Point2f place = point.pt + cv::Point2f(0.25F, 0.25F);
    const cv::Point2f centre(place.x * full.width / static_cast<float>(size.width),
                             place.y * full.height / static_cast<float>(size.height));
    features.places.push_back(place);
    // In proportion to the feature, so that it covers the same ground from near and far.
    features.colors.push_back(patches.at(centre, 1.5F * shrink * point.size));
  }
  return features;
}

std::vector<PairMatches> match_features(const std::vector<Features>& photos, Report& report) {
  report.begin("Matching photos", std::ssize(photos));
  const std::vector<std::set<int32_t>> partners = likely_partners(photos);
  std::vector<std::vector<PairMatches>> found(photos.size());
  OpenCvThreads().for_each(std::ssize(photos), 1, [&](int64_t second) {
    if (can_match(photos[second])) {
      DescriptorIndex index(photos[second].descriptors);
      for (const int32_t first : partners[second]) {
        if (can_match(photos[first])) {
          PairMatches pair{first, static_cast<int32_t>(second),
                           distinct_matches(photos[first], index)};
          keep_consistent(photos[first], photos[second], pair);
          found[second].push_back(std::move(pair));
        }
      }
    }
    report.advance();
  });
  std::vector<PairMatches> pairs;
  for (auto& some : found) {
    std::ranges::move(some, std::back_inserter(pairs));
  }
  std::erase_if(pairs, [](const PairMatches& pair) { return pair.matches.empty(); });
  return pairs;
}

std::vector<calibration::FoundTrack> tracks_of_matches(const std::vector<Features>& photos,
                                                       const std::vector<PairMatches>& pairs) {
  std::vector<int64_t> starts{0};
  for (const Features& photo : photos) {
    starts.push_back(starts.back() + std::ssize(photo.places));
  }
  calibration::Groups groups(starts.back());
  std::vector<bool> is_matched(starts.back());
  for (const PairMatches& pair : pairs) {
    for (const auto& [in_first, in_second] : pair.matches) {
      const int64_t a = starts[pair.first] + in_first;
      const int64_t b = starts[pair.second] + in_second;
      groups.join(a, b);
      is_matched[a] = is_matched[b] = true;
    }
  }
  std::vector<calibration::FoundTrack> tracks;
  std::map<int64_t, size_t> places;
  for (int64_t feature = 0; const Features& photo : photos) {
    for (const auto& seen : photo.colors) {
      if (seen && is_matched[feature]) {
        const auto [place, is_new] = places.emplace(groups.leader(feature), tracks.size());
        if (is_new) {
          tracks.push_back({tracks.size(), {}});
        }
        tracks[place->second].observations.push_back(*seen);
      }
      ++feature;
    }
  }
  return tracks;
}

}  // namespace onepass::tool
