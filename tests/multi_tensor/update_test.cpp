// The optimiser's kernels on each instruction set, against their formulas in double.
#include "onepass/multi_tensor/update.h"

#include <array>
#include <cmath>
#include <span>

#include "cpu_kernels.h"
#include "onepass/multi_tensor/kernels.h"

namespace onepass {
namespace {

using multi_tensor::MovingAverage;
using multi_tensor::Storage;

constexpr int64_t kLength = 9001;

// One parameter, after two steps.
struct Trained {
  Buffer parameter, gradient, mean, square, master;
  float steps = 2;

  Trained(DType dtype, DType of_state)
      : parameter(dtype, kLength, 2, 4),
        gradient(dtype, kLength, -1, 3),
        mean(of_state, kLength, -1, 1),
        square(of_state, kLength, 0.5F, 2),
        master(DType::kFloat32, kLength, 2, 4) {}

  void step(const CpuContext& context, Storage storage, multi_tensor::GradientControl control) {
    const std::array written{parameter.write(), FlatView<void>{{&steps}, 1}, mean.write(),
                             square.write(), master.write()};
    const auto read = gradient.read();
    const auto list = [&](size_t index) { return std::span(written).subspan(index, 1); };
    const multi_tensor::Adam<false> rule{{{0.5F}, MovingAverage(0.8), MovingAverage(0.9), 0.01F}};
    multi_tensor::update(context, {list(0), {&read, 1}, list(1), {list(2), list(3), list(4)}},
                         {rule, control, storage});
  }

  // The third step's mean, mean square and change.
  [[nodiscard]] std::array<double, 3> next(int64_t index, double factor = 1) const {
    const double scaled = factor * gradient[index];
    const double first = 0.8 * mean[index] + 0.2 * scaled;
    const double second = 0.9 * square[index] + 0.1 * scaled * scaled;
    return {first, second, -0.5 * first / 0.488 / (std::sqrt(second / 0.271) + 0.01)};
  }
};

TEST_P(CpuKernels, AdamTakesItsThirdStepOnClippedGradients) {
  const Trained before(dtype(), dtype());
  Trained after(dtype(), dtype());
  const float norm = 8;
  after.step(context(), Storage::kNearest, {.norm = &norm, .max_norm = 2});
  EXPECT_EQ(after.steps, 3);
  for (int64_t index = 0; index < kLength; ++index) {
    const auto [mean, square, change] = before.next(index, 0.25);
    const double value = before.parameter[index] + change;
    ASSERT_NEAR(after.parameter[index], value, tolerance(value)) << index;
    ASSERT_NEAR(after.mean[index], mean, tolerance(mean)) << index;
    ASSERT_NEAR(after.square[index], square, tolerance(square)) << index;
  }
}

TEST_P(CpuKernels, MasterWeightsKeepWhatRoundingLoses) {
  const Trained before(dtype(), DType::kFloat32);
  Trained after(dtype(), DType::kFloat32);
  after.step(context(), Storage::kMaster, {});
  for (int64_t index = 0; index < kLength; ++index) {
    const double value = before.master[index] + before.next(index)[2];
    ASSERT_NEAR(after.master[index], value, 1e-5) << index;
    ASSERT_NEAR(after.parameter[index], value, tolerance(value)) << index;
  }
}

TEST_P(CpuKernels, StochasticRoundingPicksANeighbourWithoutBias) {
  const Trained before(dtype(), dtype());
  Trained after(dtype(), dtype());
  after.step(context(), Storage::kStochastic, {});
  double bias = 0;
  int64_t farther = 0;
  for (int64_t index = 0; index < kLength; ++index) {
    const double value = before.parameter[index] + before.next(index)[2];
    const double error = after.parameter[index] - value;
    ASSERT_LE(std::abs(error), 2 * tolerance(value)) << index;
    bias += error / kLength;
    farther += std::abs(error) > tolerance(value) ? 1 : 0;
  }
  EXPECT_NEAR(bias, 0, 3e-4);
  EXPECT_EQ(farther > kLength / 20, dtype() == DType::kBFloat16);
}

TEST_P(CpuKernels, TheMaxNormSeesTheLastElementAndKeepsANan) {
  Buffer values(dtype(), kLength, -1, 1);
  const auto view = values.read();
  float norm = 0;
  values.set(kLength - 1, -3);
  multi_tensor::max_norm(context(), {&view, 1}, &norm);
  EXPECT_EQ(norm, 3);
  values.set(5, NAN);
  multi_tensor::max_norm(context(), {&view, 1}, &norm);
  EXPECT_TRUE(std::isnan(norm));
}

TEST_P(CpuKernels, ScalingConvertsToTheTargetsType) {
  const Buffer source(DType::kFloat32, kLength, -1, 1);
  const Buffer target(dtype(), kLength, 8, 9);
  const auto from = source.read();
  const auto to = target.write();
  multi_tensor::scale(context(), {&from, 1}, {&to, 1}, {3}, {});
  for (int64_t index = 0; index < kLength; ++index) {
    ASSERT_NEAR(target[index], 3.0 * source[index], tolerance(3.0 * source[index])) << index;
  }
}

}  // namespace
}  // namespace onepass
