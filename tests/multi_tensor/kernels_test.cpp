#include "onepass/multi_tensor/kernels.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <vector>

#include "cpu_kernels.h"
#include "onepass/core/scalar_math.h"

namespace onepass {
namespace {

TEST_P(CpuKernels, NormAndScaleAgreeWithDoublesAndFlagNaN) {
  constexpr int64_t kSize = 70001;
  const Buffer original(dtype(), kSize, -3, 3);
  Buffer values(dtype(), kSize, -3, 3);
  float total = 0;
  float each = 0;
  int32_t flag = 0;
  multi_tensor::l2_norm(context(), std::array{values.read()}, {&total, &each}, {&flag, false});
  multi_tensor::scale(context(), std::array{values.write()}, {0.3F}, {&flag, false});
  double squares = 0;
  for (int64_t index = 0; index < kSize; ++index) {
    squares += std::pow(original[index], 2);
    ASSERT_NEAR(values[index], original[index] * 0.3, tolerance(original[index] * 0.3));
  }
  EXPECT_NEAR(total, std::sqrt(squares), 1e-6 * total);
  EXPECT_EQ(each, total);
  EXPECT_EQ(flag, 0);

  values.set(17, kNaN);
  multi_tensor::scale(context(), std::array{values.write()}, {0.3F}, {&flag, false});
  EXPECT_EQ(flag, 1);
  EXPECT_TRUE(std::isnan(values[17]));
}

}  // namespace
}  // namespace onepass
