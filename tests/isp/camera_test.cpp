// The camera model's inverse and its controller on each instruction set.
#include <algorithm>
#include <array>
#include <vector>

#include "cpu_kernels.h"
#include "onepass/isp/apply.h"
#include "onepass/isp/controller.h"

namespace onepass {
namespace {

constexpr int64_t kHeight = 101;
constexpr int64_t kWidth = 97;
constexpr int64_t kSize = kHeight * kWidth * 3;

isp::ImageView image_of(const Buffer& buffer) {
  return {buffer.read(), {1, kHeight, kWidth, 3}, {0, kWidth * 3, 3, 1}};
}

TEST_P(CpuKernels, ThePhotoOfAnInverseIsThePhoto) {
  const Buffer photo(dtype(), kSize, 0.2F, 0.8F);
  const Buffer radiance(dtype(), kSize, 8, 9);
  const Buffer again(dtype(), kSize, 8, 9);
  const Buffer parameters(DType::kFloat32, 36, -0.4F, 0.1F);
  const float* values = parameters.read().as<float>();
  isp::ApplyInputs inputs{
      image_of(photo), {},    kWidth, kHeight, {values, values + 1, values + 16, values + 24},
      {1, 0},          {1, 0}};
  isp::invert_forward(context(), inputs, radiance.write().data);
  inputs.rgb = image_of(radiance);
  isp::apply_forward(context(), inputs, again.write().data);
  for (int64_t index = 0; index < kSize; ++index) {
    ASSERT_NEAR(again[index], photo[index], 3 * tolerance(photo[index])) << index;
  }
}

// The predictions, then the gradients.
std::vector<float> run_controller(const CpuContext& context, const Buffer& rgb) {
  const Buffer parameters(DType::kFloat32, isp::kControllerParameters, -0.2F, 0.2F);
  isp::Controller controller;
  for (int index = 0; index < isp::layer::kCount; ++index) {
    const float* weight = parameters.read().as<float>() + isp::layer::start(index);
    controller[index] = {weight,
                         weight + int64_t{isp::layer::outputs(index)} * isp::layer::inputs(index)};
  }
  const isp::ControllerInputs inputs{image_of(rgb), {}, {&controller, 1}, {1, 0}};
  std::vector<float> results(10 + isp::kControllerParameters);
  isp::Activations activations;
  isp::controller_forward(context, inputs, {results.data(), &results[1], &activations});
  const std::array<float, 9> upstream{1, 2, 3, 4, 5, 6, 7, 8, 9};
  isp::controller_backward(context, inputs, &activations,
                           {upstream.data(), &upstream[1], &results[9], &results[10]});
  return results;
}

// The Python tests compare the best set with torch.
TEST_P(CpuKernels, TheControllerAgreesWithTheBestSet) {
  const Buffer rgb(dtype(), kSize, 0, 1);
  CpuContext best = context();
  best.isa = best_cpu_isa();
  const std::vector<float> expected = run_controller(best, rgb);
  const std::vector<float> actual = run_controller(context(), rgb);
  ASSERT_GT(std::count_if(&expected[10], &expected[58], [](float grad) { return grad != 0; }), 24);
  for (size_t index = 0; index < expected.size(); ++index) {
    ASSERT_NEAR(actual[index], expected[index], 2e-5 * (1 + std::abs(expected[index]))) << index;
  }
}

}  // namespace
}  // namespace onepass
