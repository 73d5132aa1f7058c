#include "onepass/calibration/fit/scene.h"

#include <Eigen/Cholesky>
#include <Eigen/LU>
#include <algorithm>
#include <numeric>

#include "onepass/calibration/fit/median.h"
#include "onepass/calibration/fit/unknowns.h"

namespace onepass::calibration {
namespace {

constexpr int64_t kPointsPerThread = 256;
// Keeps a point's system invertible where a channel has no slope.
constexpr double kPointDamping = 1e-9;

using Coupling = Eigen::Matrix<double, kBlockSize, 3>;

// How a point ties a block to the others that see it: eliminating the point subtracts the product
// of two blocks' couplings from their entry.
struct Link {
  int32_t block;
  Coupling coupling;
};

struct EliminatedPoint {
  std::vector<Link> links;
  Eigen::Vector3d gradient;  // in the couplings' coordinates
};

struct Weighted {
  Eigen::Vector3d error;
  Eigen::Matrix3d by_point;
  Eigen::Matrix<double, 3, 2 * kBlockSize> by_blocks;
};

Weighted weighted(const PhotoSet& set, const Predictor& predictor, const Loss& loss,
                  const Observation& seen, const Point& point) {
  BlockJacobian by_blocks;
  const auto [error, by_point] = predictor.residual(seen, point, &by_blocks);
  const float trust = trust_in(set, seen);
  const double root =
      std::sqrt(loss.precision() * trust * loss.weight(trust * error.squaredNorm()));
  return {root * error.cast<double>(), root * by_point.cast<double>(),
          root * by_blocks.cast<double>()};
}

EliminatedPoint eliminated(const PhotoSet& set, const Predictor& predictor, const Loss& loss,
                           std::span<const Observation> track, const Point& point) {
  EliminatedPoint result{{}, Eigen::Vector3d::Zero()};
  auto& links = result.links;
  links.reserve(track.size() + 1);
  const auto coupling_of = [&](int32_t camera) -> Coupling& {
    const auto block = static_cast<int32_t>(block_of_camera(set, camera));
    const auto known = std::ranges::find(links, block, &Link::block);
    return (known != links.end() ? *known : links.emplace_back(Link{block, Coupling::Zero()}))
        .coupling;
  };
  Eigen::Matrix3d own = kPointDamping * loss.precision() * Eigen::Matrix3d::Identity();
  for (const Observation& seen : track) {
    const auto [error, by_point, by_blocks] = weighted(set, predictor, loss, seen, point);
    own += by_point.transpose() * by_point;
    result.gradient += by_point.transpose() * error;
    const auto both = by_blocks.transpose().lazyProduct(by_point).eval();
    links.push_back({seen.photo, both.topRows<kBlockSize>()});
    const int32_t camera = set.camera_of(seen);
    coupling_of(camera).topRows<kResponse>() += both.middleRows<kResponse>(kBlockSize);
    coupling_of(set.body_of(camera)).bottomRows<isp::kCrfValues>() +=
        both.bottomRows<isp::kCrfValues>();
  }
  const Eigen::Matrix3d whitening = Eigen::Matrix3d(own.llt().matrixL()).inverse();
  result.gradient = whitening * result.gradient;
  for (Link& link : links) {
    link.coupling = link.coupling.lazyProduct(whitening.transpose()).eval();
  }
  return result;
}

template <typename Item>
void prefetch(std::span<const Item> items) {
  constexpr size_t kCacheLine = 64;
  const auto bytes = std::as_bytes(items);
  for (size_t offset = 0; offset < bytes.size(); offset += kCacheLine) {
    __builtin_prefetch(&bytes[offset]);
  }
}

// Finds or adds the entries of one row.
class RowBuilder {
 public:
  RowBuilder(BlockSystem& system, int64_t row) : row_(&system.rows[row]), places_(row, -1) {}

  BlockMatrix& operator[](int32_t column) {
    if (column == std::ssize(places_)) {
      return row_->diagonal;
    }
    if (places_[column] < 0) {
      places_[column] = static_cast<int32_t>(row_->left.size());
      row_->left.push_back({column, BlockMatrix::Zero()});
    }
    return row_->left[places_[column]].values;
  }

 private:
  BlockSystem::Row* row_;
  std::vector<int32_t> places_;
};

// What one photo's observations give its own block and its camera's, with the points held.
struct PhotoSums {
  Eigen::Matrix<double, 2 * kBlockSize, 2 * kBlockSize> curvature = decltype(curvature)::Zero();
  Eigen::Matrix<double, 2 * kBlockSize, 1> gradient = decltype(gradient)::Zero();
};

// The vignetting's share goes to the photo's camera, and the response's to the first of its body.
void add_photo(const PhotoSet& set, const PhotoSums& sums, int32_t photo, BlockSystem& system) {
  system.rows[photo].diagonal += sums.curvature.topLeftCorner<kBlockSize, kBlockSize>();
  system.right_side.col(photo) -= sums.gradient.head<kBlockSize>();
  const BlockMatrix own = sums.curvature.bottomRightCorner<kBlockSize, kBlockSize>();
  const auto add = [&](int32_t camera, const BlockVector& mask) {
    const int64_t block = block_of_camera(set, camera);
    BlockSystem::Row& row = system.rows[block];
    row.diagonal += mask.asDiagonal() * own * mask.asDiagonal();
    row.left.push_back(
        {photo, mask.asDiagonal() * sums.curvature.bottomLeftCorner<kBlockSize, kBlockSize>()});
    system.right_side.col(block) -= mask.cwiseProduct(sums.gradient.tail<kBlockSize>());
  };
  const int32_t camera = set.photos[photo].camera;
  const int32_t body = set.body_of(camera);
  if (body == camera) {
    add(camera, BlockVector::Ones());
    return;
  }
  BlockVector vignetting = BlockVector::Zero();
  vignetting.head<kResponse>().setOnes();
  const BlockVector response = BlockVector::Ones() - vignetting;
  add(camera, vignetting);
  add(body, response);
  system.rows[block_of_camera(set, camera)].left.push_back(
      {static_cast<int32_t>(block_of_camera(set, body)),
       vignetting.asDiagonal() * own * response.asDiagonal()});
}

}  // namespace

Scene::Scene(const PhotoSet& set, const BlockVectors& unknowns, ThreadPool& threads)
    : set_(&set),
      threads_(&threads),
      predictor_(set, unknowns),
      points_(set.fitted.points()),
      squares_(set.fitted.observations().size()) {
  threads.for_each(set.fitted.points(), kPointsPerThread, [&](int64_t point) {
    isp::Rgb<std::vector<float>> suggested;
    for (const Observation& seen : set.fitted[point]) {
      const Point behind = predictor_.point_behind(seen);
      for (int c = 0; c < 3; ++c) {
        suggested[c].push_back(behind[c]);
      }
    }
    points_[point] = {median(suggested[0]), median(suggested[1]), median(suggested[2])};
    measure(point);
  });
}

void Scene::measure(int64_t point) {
  float* square = &squares_[set_->fitted.start(point)];
  for (const Observation& seen : set_->fitted[point]) {
    *square++ =
        trust_in(*set_, seen) * predictor_.residual(seen, points_[point]).value.squaredNorm();
  }
}

Scene Scene::refitted(const BlockVectors& unknowns, const Loss& loss) const {
  constexpr int kMostSteps = 4;
  constexpr double kShortStep = 2e-3;
  constexpr double kLongestStep = 1;
  Scene next = *this;
  next.predictor_ = Predictor(*set_, unknowns);
  threads_->for_each(std::ssize(points_), kPointsPerThread, [&](int64_t point) {
    for (int step = 0; step < kMostSteps; ++step) {
      Eigen::Matrix3d curvature = kPointDamping * Eigen::Matrix3d::Identity();
      Eigen::Vector3d gradient = Eigen::Vector3d::Zero();
      const float* old_square = &squares_[set_->fitted.start(point)];
      for (const Observation& seen : set_->fitted[point]) {
        const auto [error, by_point] = next.predictor_.residual(seen, next.points_[point]);
        const float trust = trust_in(*set_, seen);
        // Until the point has followed the photos, its errors do not show which are outliers.
        const float weight =
            trust * loss.weight(step == 0 ? *old_square++ : trust * error.squaredNorm());
        const Eigen::Matrix3d slopes = by_point.cast<double>();
        curvature += weight * slopes.transpose() * slopes;
        gradient += weight * slopes.transpose() * error.cast<double>();
      }
      const Eigen::Vector3d move = curvature.inverse() * gradient;
      const double length = move.cwiseAbs().maxCoeff();
      next.points_[point] -= (move / std::max(1.0, length / kLongestStep)).cast<float>();
      if (length < kShortStep) {
        break;
      }
    }
    next.measure(point);
  });
  return next;
}

double Scene::cost(const Loss& loss) const {
  return std::accumulate(squares_.begin(), squares_.end(), 0.0,
                         [&](double total, float square) { return total + loss.cost(square); });
}

float Scene::noise() const {
  constexpr float kMedianOfChiSquared3 = 2.366F;
  constexpr float kRoundingNoise = 1e-3F;
  std::vector<float> squares = squares_;
  // Each point has absorbed one observation's worth of its track's error.
  const auto count = static_cast<float>(squares.size());
  const float unabsorbed = 1 - static_cast<float>(points_.size()) / count;
  return std::max(std::sqrt(median(squares) / (kMedianOfChiSquared3 * unabsorbed)), kRoundingNoise);
}

// Each row has one writer, so no sum needs a lock or depends on the threads.
BlockSystem Scene::reduced_system(const Loss& loss) const {
  const Tracks& tracks = set_->fitted;
  std::vector<EliminatedPoint> points(tracks.points());
  threads_->for_each(tracks.points(), kPointsPerThread, [&](int64_t point) {
    points[point] = eliminated(*set_, predictor_, loss, tracks[point], points_[point]);
  });
  const int64_t photos = std::ssize(set_->photos);
  const int64_t blocks = photos + std::ssize(set_->cameras);
  std::vector<std::vector<int64_t>> points_of(blocks);
  for (int64_t point = 0; point < tracks.points(); ++point) {
    for (const Link& link : points[point].links) {
      points_of[link.block].push_back(point);
    }
  }

  BlockSystem system;
  system.rows.resize(blocks);
  system.right_side = system.curvature = BlockVectors::Zero(kBlockSize, blocks);
  std::vector<PhotoSums> photo_sums(photos);
  threads_->for_each(blocks, 1, [&](int64_t turn) {
    const int64_t block = blocks - 1 - turn;  // the longest rows first
    RowBuilder row(system, block);
    for (const int64_t& point : points_of[block]) {
      // A row's points lie all over memory.
      if (&point != &points_of[block].back()) {
        const int64_t next = *std::next(&point);
        prefetch(std::span<const Link>(points[next].links));
        prefetch(tracks[next]);
      }
      const auto& [links, gradient] = points[point];
      const Coupling& own = std::ranges::find(links, block, &Link::block)->coupling;
      system.right_side.col(block) += own * gradient;
      for (const Link& link : links) {
        if (link.block <= block) {
          row[link.block] -= own.lazyProduct(link.coupling.transpose());
        }
      }
      if (block < photos) {
        const Observation& seen = *std::ranges::find(tracks[point], block, &Observation::photo);
        const Weighted slopes = weighted(*set_, predictor_, loss, seen, points_[point]);
        const auto columns = slopes.by_blocks.transpose().eval();
        photo_sums[block].curvature += columns.lazyProduct(slopes.by_blocks);
        photo_sums[block].gradient += columns.lazyProduct(slopes.error);
      }
    }
    system.rows[block].left.shrink_to_fit();
  });
  for (int32_t photo = 0; photo < photos; ++photo) {
    add_photo(*set_, photo_sums[photo], photo, system);
  }
  return system;
}

}  // namespace onepass::calibration
