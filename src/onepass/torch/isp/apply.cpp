// isp.apply and isp.invert: checks, dispatch and autograd.
#include "onepass/isp/apply.h"

#include <utility>

#include "onepass/torch/autograd_node.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/isp/arguments.h"
#include "onepass/torch/ops.h"
#include "onepass/torch/ownership.h"
#include "onepass/torch/registration.h"

namespace onepass::ops {
namespace {
namespace apply_op {

enum class Direction : uint8_t { kApply, kInvert };

constexpr const char* name_of(Direction direction) {
  return direction == Direction::kApply ? "isp.apply" : "isp.invert";
}

struct Arguments {
  ONEPASS_FIELDS((CameraArguments, camera), (bool, neutral_frame, false));
};

template <Direction kDirection>
Tensor forward_kernel(const Arguments& args) {
  const char* op = name_of(kDirection);
  const Tensor& rgb = args.camera.rgb;
  args.camera.check(op);
  Call call(rgb.device());
  const Result out = call.result(rgb.sym_sizes(), rgb.scalar_type());
  if (call.has_data()) {
    const isp::ApplyInputs inputs = args.camera.read(op, call, args.neutral_frame);
    if (rgb.numel() > 0) {
      call.run([&](const auto& context) {
        kDirection == Direction::kApply ? isp::apply_forward(context, inputs, out.data())
                                        : isp::invert_forward(context, inputs, out.data());
      });
    }
  }
  return out.tensor();
}

struct BackwardArguments {
  ONEPASS_FIELDS((Tensor, grad_out), (ImageAndTables, wanted), (Arguments, forward));
};

// One that is not wanted is empty.
struct Gradients {
  ONEPASS_FIELDS((Tensor, rgb), (CameraTables, tables));
};

template <Direction kDirection>
Gradients backward_kernel(const BackwardArguments& args) {
  const char* op = name_of(kDirection);
  const CameraArguments& camera = args.forward.camera;
  const Tensor& rgb = camera.rgb;
  const auto [wants_rgb, wants_tables] = args.wanted;
  camera.check(op);
  Argument(op, "grad_out", args.grad_out)
      .has_dtype({rgb.scalar_type()}, "that of rgb")
      .is_on(rgb.device(), "rgb")
      .has_shape(args.grad_out.sym_sizes().equals(rgb.sym_sizes()), rgb.sym_sizes());
  Call call(rgb.device());
  const Result grad_rgb = call.result_if(wants_rgb, rgb.sym_sizes(), rgb.scalar_type());
  const TableResults grad_tables =
      TableResults::of(camera.tables, [&, is_wanted = wants_tables](const Tensor& table) {
        return call.result_if(is_wanted, table.sym_sizes(), at::kFloat);
      });
  if (call.has_data()) {
    const isp::ApplyInputs inputs = camera.read(op, call, args.forward.neutral_frame);
    const isp::ImageView upstream = call.read_strided<4>(args.grad_out);
    const isp::ApplyGradients gradients{grad_rgb.data(), grad_tables.floats()};
    call.run([&](const auto& context) {
      kDirection == Direction::kApply ? isp::apply_backward(context, inputs, upstream, gradients)
                                      : isp::invert_backward(context, inputs, upstream, gradients);
    });
  }
  return {grad_rgb.tensor(), grad_tables.tensors()};
}

// NOLINTBEGIN(modernize-avoid-c-style-cast): it takes the template's argument for one
template <Direction kDirection>
constexpr Operator<forward_kernel<kDirection>> kForward(kDirection == Direction::kApply
                                                            ? "isp_apply"
                                                            : "isp_invert");
template <Direction kDirection>
constexpr Operator<backward_kernel<kDirection>> kBackward(kDirection == Direction::kApply
                                                              ? "isp_apply_backward"
                                                              : "isp_invert_backward");
// NOLINTEND(modernize-avoid-c-style-cast)

template <Direction kDirection>
struct CameraModel : Node<CameraModel<kDirection>> {
  using Inputs = Gradients;
  using Outputs = Tensor;
  using Saved = Arguments;

  static Inputs gradients(Saved saved, Tensor upstream, const Needs<Inputs>& needs) {
    const ImageAndTables wanted{needs(&Inputs::rgb), needs(&Inputs::tables)};
    return kBackward<kDirection>.from_backward({std::move(upstream), wanted, std::move(saved)});
  }
};

template <Direction kDirection>
Tensor autograd_kernel(Arguments args) {
  if (args.camera.pixel_coords.has_value()) {
    Argument(name_of(kDirection), "pixel_coords", *args.camera.pixel_coords).needs_no_gradient();
  }
  Tensor out = kForward<kDirection>.below_autograd(args);
  Gradients inputs{args.camera.rgb, args.camera.tables};
  add_node<CameraModel<kDirection>>(std::move(inputs), out, std::move(args));
  return out;
}

TORCH_LIBRARY_FRAGMENT(onepass, library) {
  kForward<Direction::kApply>.define<autograd_kernel<Direction::kApply>>(library);
  kForward<Direction::kInvert>.define<autograd_kernel<Direction::kInvert>>(library);
  kBackward<Direction::kApply>.define_without_gradient(library);
  kBackward<Direction::kInvert>.define_without_gradient(library);
}

}  // namespace apply_op
}  // namespace

Tensor isp_apply(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                 const Tensor& color, const Tensor& crf, const CameraOptions& options) {
  return apply_op::kForward<apply_op::Direction::kApply>(
      {CameraArguments::of(rgb, {exposure, vignetting, color, crf}, options)});
}

Tensor isp_invert(const Tensor& rgb, const Tensor& exposure, const Tensor& vignetting,
                  const Tensor& color, const Tensor& crf, const CameraOptions& options) {
  return apply_op::kForward<apply_op::Direction::kInvert>(
      {CameraArguments::of(rgb, {exposure, vignetting, color, crf}, options)});
}

}  // namespace onepass::ops
