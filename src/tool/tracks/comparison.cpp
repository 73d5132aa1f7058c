#include "tool/tracks/comparison.h"

#include <algorithm>
#include <bitset>
#include <complex>

namespace onepass::tool {
namespace {

constexpr size_t kFewestMatches = 8;

// Lowe's ratio test, and then the best claim on each feature.
std::vector<Match> distinct_matches(const Features& first, const Features& second) {
  constexpr float kRatio = 0.85F;
  std::vector<Nearest> claims(second.points.size(), {0, kNoDistance});
  DescriptorTable(second.descriptors)
      .measure(first.descriptors, [&](int32_t feature, std::span<int16_t> distances) {
        const Nearest best = take_nearest(distances);
        const float next = std::ranges::min(distances);
        if (static_cast<float>(best.distance) < kRatio * kRatio * next &&
            best.distance < claims[best.place].distance) {
          claims[best.place] = {feature, best.distance};
        }
      });
  std::vector<Match> matches;
  for (size_t feature = 0; feature < claims.size(); ++feature) {
    if (claims[feature].distance != kNoDistance) {
      matches.push_back(
          {static_cast<uint16_t>(claims[feature].place), static_cast<uint16_t>(feature)});
    }
  }
  return matches;
}

// Points are complex numbers here, so that one product turns and scales.
using Complex = std::complex<float>;

Complex complex_of(cv::Point2f point) { return {point.x, point.y}; }
float square_of(Complex value) { return value.real() * value.real() + value.imag() * value.imag(); }

// What a match says of how its surroundings moved.
struct Motion {
  Motion(const Feature& a, const Feature& b)
      : from(complex_of(a.place)),
        to(complex_of(b.place)),
        turn(complex_of(b.axis) / complex_of(a.axis)) {}

  // Whether a match nearby moved, turned and grew as this one says it should.
  [[nodiscard]] bool is_borne_out_by(const Motion& other, float reach) const {
    constexpr float kSameFeature = 3;
    constexpr float kPlayOfPlace = 0.3F;
    constexpr float kPlayOfTurn = 0.5F;
    const float apart = square_of(other.from - from);
    if (apart > reach * reach || apart < kSameFeature * kSameFeature ||
        square_of(other.turn - turn) > kPlayOfTurn * kPlayOfTurn * square_of(turn)) {
      return false;
    }
    const Complex expected = (turn + other.turn) / 2.0F * (other.from - from);
    return square_of(other.to - to - expected) < kPlayOfPlace * kPlayOfPlace * square_of(expected);
  }

  Complex from, to, turn;
};

// Keeps the matches that their neighbours bear out. Unlike one geometry for the whole frame, this
// holds for any lens and any depth of scene.
void keep_consistent(const Features& first, const Features& second, std::vector<Match>& matches) {
  constexpr int kWitnesses = 3;
  constexpr float kReach = 0.2F;  // of the frame
  const float reach = kReach * std::sqrt(static_cast<float>(first.size.area()));
  // The second round counts only the witnesses that passed the first.
  for (int round = 0; round < 2; ++round) {
    std::vector<Motion> motions;
    motions.reserve(matches.size());
    for (const Match match : matches) {
      motions.emplace_back(first.points[match.first], second.points[match.second]);
    }
    std::vector<Match> kept;
    for (size_t match = 0; match < matches.size(); ++match) {
      int witnesses = 0;
      for (auto other = motions.begin(); other != motions.end() && witnesses < kWitnesses;
           ++other) {
        witnesses += motions[match].is_borne_out_by(*other, reach) ? 1 : 0;
      }
      if (witnesses == kWitnesses) {
        kept.push_back(matches[match]);
      }
    }
    matches = std::move(kept);
  }
}

// A date stamp, a logo or the car's bonnet stays in place too, but only in part of the frame.
bool fill_the_frame(const Features& first, std::span<const Match> matches) {
  constexpr int kCellsAlong = 4;
  std::bitset<size_t{kCellsAlong} * kCellsAlong> cells;
  for (const Match match : matches) {
    const cv::Point place = first.points[match.first].place;
    cells.set(place.y * kCellsAlong / first.size.height * kCellsAlong +
              place.x * kCellsAlong / first.size.width);
  }
  return 2 * cells.count() > cells.size();
}

// The RMS movement of the shift, turn and zoom that fit best. Single features are too unsteady.
float movement_of(const Features& first, const Features& second, std::span<const Match> matches) {
  const auto count = static_cast<float>(matches.size());
  Complex centre;
  for (const Match match : matches) {
    centre += complex_of(first.points[match.first].place) / count;
  }
  Complex shift;
  Complex twist;
  float spread = 0;
  for (const Match match : matches) {
    const Complex place = complex_of(first.points[match.first].place);
    const Complex move = complex_of(second.points[match.second].place) - place;
    shift += move / count;
    twist += move * std::conj(place - centre) / count;
    spread += square_of(place - centre) / count;
  }
  return std::sqrt(square_of(shift) + square_of(twist) / spread);
}

}  // namespace

bool grids_agree(const View& first, const View& second) {
  return first.size == second.size && show_the_same(first.grid, second.grid);
}

Comparison compare(const View& first, const View& second) {
  constexpr float kInPlace = 2.5F;
  constexpr float kLeastMovement = 1;
  using Verdict = Comparison::Verdict;
  const Features& a = first.features;
  const Features& b = second.features;
  std::vector<Match> matches;
  if (std::min(a.points.size(), b.points.size()) >= kFewestMatches) {
    matches = distinct_matches(a, b);
    keep_consistent(a, b, matches);
  }
  const auto stayed = [&](Match match) {
    return cv::norm(a.points[match.first].place - b.points[match.second].place) < kInPlace;
  };
  std::vector<Match> in_place;
  std::ranges::copy_if(matches, std::back_inserter(in_place), stayed);
  // Clouds or a crowd may have more features than the ground that they pass over.
  if (in_place.size() >= kFewestMatches &&
      ((2 * in_place.size() >= matches.size() && fill_the_frame(a, in_place)) ||
       grids_agree(first, second))) {
    const bool is_still = first.size == second.size && movement_of(a, b, in_place) < kLeastMovement;
    return {is_still ? Verdict::kStill : Verdict::kMoved, std::move(matches)};
  }
  std::erase_if(matches, stayed);
  if (matches.size() >= kFewestMatches) {
    matches.shrink_to_fit();
    return {Verdict::kMoved, std::move(matches)};
  }
  return {grids_agree(first, second) ? Verdict::kStill : Verdict::kUnrelated, {}};
}

}  // namespace onepass::tool
