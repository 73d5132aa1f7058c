#include "onepass/calibration/fit/block_system.h"

#include <Eigen/LU>
#include <array>

namespace onepass::calibration {
namespace {

constexpr int kMostIterations = 500;
constexpr double kTolerance = 1e-2;
// A fixed number of partial products, so that the result does not depend on the threads.
constexpr int kParts = 8;

BlockVectors times(const std::vector<BlockSystem::Row>& rows, const BlockVectors& vector,
                   ThreadPool& threads) {
  std::array<BlockVectors, kParts> parts;
  threads.for_each(kParts, 1, [&](int64_t part) {
    BlockVectors& sum = parts[part].setZero(kBlockSize, vector.cols());
    for (int64_t row = part; row < std::ssize(rows); row += kParts) {
      const BlockVector own = vector.col(row);
      BlockVector total = rows[row].diagonal.lazyProduct(own);
      for (const auto& [column, values] : rows[row].left) {
        total += values.lazyProduct(vector.col(column));
        sum.col(column) += values.transpose().lazyProduct(own);
      }
      sum.col(row) += total;
    }
  });
  for (int part = 1; part < kParts; ++part) {
    parts[0] += parts[part];
  }
  return parts[0];
}

double dot(const BlockVectors& a, const BlockVectors& b) { return a.cwiseProduct(b).sum(); }

}  // namespace

BlockVectors BlockSystem::solve(double damping, ThreadPool& threads) const {
  const BlockVectors added = damping * curvature;
  // With an unknown's row and column missing from the preconditioner, it never moves.
  std::vector<BlockMatrix> inverses(rows.size());
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    const BlockVector is_free = (curvature.col(row).array() > 0).cast<double>();
    BlockMatrix block = is_free.asDiagonal() * rows[row].diagonal * is_free.asDiagonal();
    block.diagonal() += added.col(row) + BlockVector::Ones() - is_free;
    inverses[row] = is_free.asDiagonal() * block.inverse() * is_free.asDiagonal();
  }
  const auto preconditioned = [&](BlockVectors vector) {
    for (int64_t row = 0; row < std::ssize(rows); ++row) {
      vector.col(row) = inverses[row].lazyProduct(vector.col(row)).eval();
    }
    return vector;
  };

  BlockVectors solution = BlockVectors::Zero(kBlockSize, right_side.cols());
  BlockVectors residual = right_side;
  BlockVectors direction = preconditioned(residual);
  double size = dot(residual, direction);
  const double small_enough = kTolerance * kTolerance * size;
  for (int iteration = 0; iteration < kMostIterations && size > small_enough; ++iteration) {
    BlockVectors product = times(rows, direction, threads) + added.cwiseProduct(direction);
    product.reshaped() += wide_slopes.transpose() * (wide_slopes * flat(direction));
    const double length = size / dot(direction, product);
    solution += length * direction;
    residual -= length * product;
    const BlockVectors downhill = preconditioned(residual);
    const double next_size = dot(residual, downhill);
    direction = downhill + next_size / size * direction;
    size = next_size;
  }
  return solution;
}

}  // namespace onepass::calibration
