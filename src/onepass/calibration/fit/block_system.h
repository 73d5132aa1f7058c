// A sparse symmetric system with one block of unknowns for each photo and each camera.
#pragma once

#include <Eigen/Core>
#include <Eigen/SparseCore>
#include <cstdint>
#include <vector>

#include "onepass/core/context.h"

namespace onepass::calibration {

inline constexpr int kBlockSize = 9;

using BlockVector = Eigen::Matrix<double, kBlockSize, 1>;
using BlockMatrix = Eigen::Matrix<double, kBlockSize, kBlockSize>;
using BlockVectors = Eigen::Matrix<double, kBlockSize, Eigen::Dynamic>;  // a column for each block

inline Eigen::Map<const Eigen::VectorXd> flat(const BlockVectors& blocks) {
  return {blocks.data(), blocks.size()};
}

struct BlockSystem {
  struct Entry {
    int32_t column;
    BlockMatrix values;
  };
  struct Row {
    BlockMatrix diagonal = BlockMatrix::Zero();
    std::vector<Entry> left;  // of the diagonal; those of one column add up
  };

  std::vector<Row> rows;
  // A few residuals that each involve many blocks, by the unknowns in column order. Their squares
  // are part of the matrix, but would fill `rows`.
  Eigen::SparseMatrix<double> wide_slopes;
  BlockVectors right_side;
  // What damping is relative to. It is 0 for an unknown that is held where it is.
  BlockVectors curvature;

  // By conjugate gradients: factorising a thousand photos that all overlap would take minutes.
  [[nodiscard]] BlockVectors solve(double damping, ThreadPool& threads) const;
};

}  // namespace onepass::calibration
