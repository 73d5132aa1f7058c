// Recovers three photos' exposures and colours with libtorch. Usage: train_camera [cpu|cuda]
#include <onepass/torch/ops.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <exception>
#include <iostream>

namespace {

constexpr int64_t kFrames = 3;
constexpr int kSteps = 400;

// The largest error that is left in an exposure, in stops.
float train(at::Device device) {
  torch::manual_seed(0);
  const at::Tensor renders = 0.05 + 0.4 * torch::rand({kFrames, 48, 64, 3}, device);
  const at::Tensor vignetting = torch::zeros({1, 3, 5}, device);
  const at::Tensor crf = torch::zeros({1, 3, 4}, device);
  const onepass::ops::CameraOptions camera{.camera_idx = 0,
                                           .frame_idx = torch::arange(kFrames, device)};

  const at::Tensor hidden_exposure = torch::linspace(-0.6, 0.6, kFrames, device);
  const at::Tensor hidden_color = 0.3 * torch::randn({kFrames, 8}, device);
  const at::Tensor photos =
      onepass::ops::isp_apply(renders, hidden_exposure, vignetting, hidden_color, crf, camera);

  const at::Tensor exposure = torch::zeros_like(hidden_exposure).requires_grad_();
  const at::Tensor color = torch::zeros_like(hidden_color).requires_grad_();
  torch::optim::Adam optimizer({exposure, color});
  for (int step = 0; step < kSteps; ++step) {
    optimizer.param_groups()[0].options().set_lr(0.02 * (kSteps - step) / kSteps);
    optimizer.zero_grad();
    const at::Tensor corrected =
        onepass::ops::isp_apply(renders, exposure, vignetting, color, crf, camera);
    const at::Tensor loss = onepass::ops::isp_photometric_loss(corrected, photos);
    loss.backward();
    optimizer.step();
    if (step % 100 == 0) {
      std::cout << "Step " << step << ": loss " << loss.item<float>() << "\n";
    }
  }
  return (exposure - hidden_exposure).abs().max().item<float>();
}

}  // namespace

int main(int count, char** arguments) {
  try {
    const float error = train(at::Device(count > 1 ? arguments[1] : "cpu"));
    std::cout << "Exposures are within " << error << " stops\n";
    return error < 0.01 ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
