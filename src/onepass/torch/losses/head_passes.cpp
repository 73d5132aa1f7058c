#include "onepass/torch/losses/head_passes.h"

#include <ATen/ops/sum.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "onepass/losses/tokens.h"
#include "onepass/torch/losses/collectives.h"
#include "onepass/torch/losses/head_products.h"
#include "onepass/torch/ownership.h"

namespace onepass::ops {
namespace {

using at::Tensor;
using losses::Normalizers;
using losses::RowSummary;

struct Tile {
  Range rows, classes;
};

// Hands out the kept bytes in order, so that both passes find the same pieces.
class KeptBytes {
 public:
  explicit KeptBytes(Tensor bytes) : bytes_(std::move(bytes)) {}

  Tensor take(int64_t rows, int64_t columns, at::ScalarType dtype) {
    const int64_t size = rows * columns * static_cast<int64_t>(at::elementSize(dtype));
    used_ += size;
    return bytes_.narrow(0, used_ - size, size).view(dtype).view({rows, columns});
  }
  // An operator's result must not depend on what its memory held before.
  void clear_the_rest() const { bytes_.slice(0, used_).zero_(); }

 private:
  Tensor bytes_;
  int64_t used_ = 0;
};

// One pass over a head. What it allocates dies with it.
class Pass {
 public:
  Pass(const HeadInputs& head, const LossSettings& settings)
      : head_(head),
        settings_(settings),
        call_(head.input.device()),
        sizes_{head.rows.count,
               head.weight.size(1),
               head.weight.size(0),
               static_cast<int64_t>(at::elementSize(head.precision)),
               !is_operand(head.weight, head.precision),
               head.rows.is_packed || !is_operand(as_matrix(head.input), head.precision)},
        all_{{0, sizes_.rows}, {0, sizes_.classes}},
        tokens_(call_.result({sizes_.rows}, at::kLong)),
        positions_(call_.result({sizes_.rows}, at::kLong)),
        bias_(head.bias.defined() ? head.bias.to(head.precision).clone(at::MemoryFormat::Contiguous)
                                  : Tensor()),
        kept_(head.kept) {
    run_step(losses::AssignRows{head.labels, sizes_.rows, head.rows.is_packed,
                                tokens_.data<int64_t>(), positions_.data<int64_t>()});
  }

  void forward(RowSummary* summaries, Normalizers* normalizers) {
    if (head_.strategy != Strategy::kKeepLogits) {
      choose_unit({}, normalizers);
    }
    if (sizes_.rows > 0) {
      if (head_.strategy == Strategy::kKeepLogits) {
        keep_logits(summaries);
      } else if (head_.strategy == Strategy::kKeepSums) {
        keep_sums(summaries, normalizers);
      } else {
        Operands operands = make_operands();
        find_logit_gradient(operands, all_, take_logits(sizes_.classes, true), summaries,
                            normalizers);
      }
    }
    kept_.clear_the_rest();
  }

  void backward(const losses::GradientInputs& saved, const HeadGradients& gradients) {
    if (sizes_.rows == 0) {
      for (const Tensor& gradient : {gradients.input, gradients.weight, gradients.bias}) {
        if (gradient.defined()) {
          gradient.zero_();
        }
      }
      return;
    }
    if (gradients.input.defined() && head_.rows.is_packed) {
      gradients.input.zero_();
    }
    const Result units = call_.result({kNormalizerFloats}, at::kFloat);
    auto* normalizers = units.data<Normalizers>();
    const Destination destination{gradients, packed_positions(), &normalizers->unit};
    if (head_.strategy == Strategy::kKeepLogits) {
      choose_unit(saved.upstream, normalizers);
      differentiate_kept_logits(saved, normalizers, destination);
      return;
    }
    run_step(losses::ScaleUnit{saved.normalizers, saved.upstream, &normalizers->unit});
    if (head_.strategy == Strategy::kKeepSums) {
      round_sums(take_sums(), destination);
    } else {
      multiply_out_kept_gradient(destination);
    }
  }

 private:
  struct Operands {
    Operand input, weight;
  };

  struct Destination {
    HeadGradients gradients;
    const int64_t* positions = nullptr;  // of the rows in the input's gradient
    const float* scale = nullptr;

    [[nodiscard]] Wanted wanted() const {
      return {gradients.input.defined(), gradients.weight.defined(), gradients.bias.defined()};
    }
  };

  template <typename Step>
  void run_step(const Step& step) {
    call_.run([&](const auto& context) { losses::run_step(context, step); });
  }

  void choose_unit(const losses::Upstream& upstream, Normalizers* normalizers) {
    run_step(losses::ChooseUnit{head_.labels, upstream, head_.precision == at::kHalf, normalizers});
  }

  [[nodiscard]] const int64_t* packed_positions() const {
    return head_.rows.is_packed ? positions_.data<int64_t>() : nullptr;
  }
  [[nodiscard]] int64_t spare_room() const { return head_.room - head_.kept.numel(); }
  [[nodiscard]] int64_t scratch_bytes() const { return product_scratch_bytes(head_.room); }

  [[nodiscard]] Operands make_operands() const {
    const bool needs_positions = head_.rows.is_packed || as_matrix(head_.input).dim() != 2;
    return {{head_.input, needs_positions ? positions_.data<int64_t>() : nullptr, head_.precision},
            {head_.weight, nullptr, head_.precision}};
  }

  Tensor take_logits(int64_t classes, bool clears_padding) {
    const Tensor padded = kept_.take(sizes_.rows, padded_classes(classes), head_.precision);
    if (clears_padding) {
      padded.slice(1, classes).zero_();
    }
    return padded.narrow(1, 0, classes);
  }

  HeadGradients take_sums() {
    const auto take_if = [&](bool is_planned, int64_t rows, int64_t columns) {
      return is_planned ? kept_.take(rows, columns, at::kFloat) : Tensor();
    };
    return {take_if(head_.planned.input, sizes_.rows, sizes_.hidden),
            take_if(head_.planned.weight, sizes_.classes, sizes_.hidden),
            take_if(head_.planned.bias, 1, sizes_.classes)};
  }

  // cuBLAS is eight times slower on a width that is no multiple of 16 bytes, whatever the stride.
  // So the last few classes of an odd vocabulary get products of their own.
  [[nodiscard]] std::vector<Range> product_parts(Range classes) const {
    const int64_t odd = sizes_.element_bytes == 2 ? classes.size % 8 : 0;
    if (odd == 0 || odd == classes.size) {
      return {classes};
    }
    return {{classes.start, classes.size - odd}, {classes.end() - odd, odd}};
  }

  void find_logits(Operands& operands, Tile tile, const Tensor& logits) const {
    const Tensor inputs = operands.input.rows(tile.rows);
    const Tensor weights = operands.weight.rows(tile.classes);
    for (const Range part : product_parts(tile.classes)) {
      const int64_t offset = part.start - tile.classes.start;
      multiply(logits.narrow(1, offset, part.size), inputs,
               weights.narrow(0, offset, part.size).t(),
               {.bias = bias_.defined() ? bias_.narrow(0, part.start, part.size) : Tensor(),
                .max_scratch_bytes = scratch_bytes()});
    }
  }

  // A Call of its own frees each kernel's scratch before the next.
  template <typename Kernel>
  void run_on(Tile tile, const Tensor& logits, const Kernel& kernel) const {
    Call call(logits.device());
    const losses::CrossEntropyInputs inputs{call.read_rows(logits), head_.labels,
                                            tokens_.data<int64_t>() + tile.rows.start,
                                            settings_.first_class + tile.classes.start};
    call.run([&](const auto& context) { kernel(context, inputs); });
  }

  void find_logit_gradient(Operands& operands, Tile tile, const Tensor& logits,
                           RowSummary* summaries, const Normalizers* normalizers) const {
    find_logits(operands, tile, logits);
    run_on(tile, logits, [&](const auto& context, const auto& inputs) {
      losses::summarize_with_gradient(context, inputs, normalizers, summaries,
                                      Call::write_rows(logits));
    });
  }

  // No tile straddles `boundary`, a class.
  [[nodiscard]] std::vector<Tile> tiles_of(const Sweep& sweep, int64_t boundary) const {
    const std::vector<Range> rows = split(all_.rows, sweep.tile_rows);
    std::vector<Tile> tiles;
    for (const Range whole : {Range{0, boundary}, Range{boundary, sizes_.classes - boundary}}) {
      // A run's sum must be finished before the next one's begins in the same buffer.
      for (const Range run : sweep.are_classes_outer ? product_parts(whole) : std::vector{whole}) {
        for (const Range classes : split(run, sweep.tile_classes)) {
          for (const Range some_rows : rows) {
            tiles.push_back({some_rows, classes});
          }
        }
      }
    }
    if (!sweep.are_classes_outer) {
      std::ranges::sort(tiles, {},
                        [](Tile tile) { return std::pair(tile.rows.start, tile.classes.start); });
    }
    return tiles;
  }

  [[nodiscard]] MatrixBuffer tile_buffer() const { return {head_.input.device(), head_.precision}; }

  static Tensor tile_in(MatrixBuffer& buffer, Tile tile) {
    return buffer.matrix(tile.rows.size, tile.classes.size, padded_classes(tile.classes.size));
  }

  static Tensor part_of(const Tensor& logits, Tile tile) {
    return logits.narrow(0, tile.rows.start, tile.rows.size)
        .narrow(1, tile.classes.start, tile.classes.size);
  }

  void keep_logits(RowSummary* summaries) {
    const Tensor kept = take_logits(kept_classes(sizes_, head_.kept.numel()), true);
    Operands operands = make_operands();
    MatrixBuffer buffer = tile_buffer();
    for (const Tile tile : tiles_of(plan_sweeps(sizes_, {}, spare_room())[0], kept.size(1))) {
      const bool is_kept = tile.classes.start < kept.size(1);
      const Tensor logits = is_kept ? part_of(kept, tile) : tile_in(buffer, tile);
      find_logits(operands, tile, logits);
      run_on(tile, logits, [&](const auto& context, const auto& inputs) {
        losses::summarize_tile(context, inputs, tile.classes.start == 0, summaries);
      });
    }
  }

  void keep_sums(RowSummary* summaries, const Normalizers* normalizers) {
    const Sweep sweep{head_.planned, false, chunk_rows(sizes_, spare_room()), sizes_.classes};
    MatrixBuffer buffer = tile_buffer();
    multiply_out(sweep, 0, {take_sums()}, [&](Operands& operands, Tile tile) {
      Tensor logits = tile_in(buffer, tile);
      find_logit_gradient(operands, tile, logits, summaries, normalizers);
      return logits;
    });
  }

  static void round_sums(const HeadGradients& sums, const Destination& to) {
    const Wanted wanted = to.wanted();
    if (wanted.input) {
      store_rows(to.gradients.input, to.positions, sums.input, to.scale);
    }
    if (wanted.weight) {
      store_rows(to.gradients.weight, nullptr, sums.weight, to.scale);
    }
    if (wanted.bias) {
      store_rows(to.gradients.bias, nullptr, sums.bias, to.scale);
    }
  }

  // In two sweeps, so that the first one's buffers are gone before the second needs any.
  void multiply_out_kept_gradient(const Destination& to) {
    const Tensor gradient = take_logits(sizes_.classes, false);
    const Wanted wanted = to.wanted();
    for (const Wanted part :
         {Wanted{.input = wanted.input}, Wanted{.weight = wanted.weight, .bias = wanted.bias}}) {
      multiply_out({part, false, sizes_.rows, sizes_.classes}, 0, to,
                   [&](Operands&, Tile) -> const Tensor& { return gradient; });
    }
  }

  // The kept logits stay as they are, for a second backward.
  void differentiate_kept_logits(const losses::GradientInputs& saved, const Normalizers* in_units,
                                 const Destination& to) {
    const Tensor kept = take_logits(kept_classes(sizes_, head_.kept.numel()), false);
    // Each rank has a part of the input's gradient, and they are added before the one rounding.
    const bool is_partial = settings_.is_sharded() && to.wanted().input;
    Destination own = to;
    if (is_partial) {
      own.gradients.input = call_.result({sizes_.rows, sizes_.hidden}, at::kFloat).tensor();
      own.positions = nullptr;
    }
    losses::NumberSlopes* slopes = to.gradients.number_slopes;
    for (const Sweep& sweep : plan_sweeps(sizes_, to.wanted(), spare_room())) {
      MatrixBuffer buffer = tile_buffer();
      multiply_out(sweep, kept.size(1), own, [&](Operands& operands, Tile tile) {
        Tensor gradient = tile_in(buffer, tile);
        const bool is_kept = tile.classes.start < kept.size(1);
        if (!is_kept) {
          find_logits(operands, tile, gradient);
        }
        run_on(tile, is_kept ? part_of(kept, tile) : gradient,
               [&](const auto& context, const auto& inputs) {
                 if (slopes != nullptr) {
                   losses::run_step(
                       context, losses::AddNumberSlopes{inputs, saved, slopes + tile.rows.start});
                 }
                 losses::cross_entropy_backward(context, inputs,
                                                {saved.summaries, in_units, saved.upstream},
                                                Call::write_rows(gradient));
               });
        return gradient;
      });
      slopes = nullptr;  // a second sweep sees the same logits
    }
    if (is_partial) {
      sum_over_ranks(settings_.group, own.gradients.input);
      store_rows(to.gradients.input, to.positions, own.gradients.input, nullptr);
    }
  }

  // From the logits' gradient, which `gradient_of(operands, tile)` gives, to the sweep's wanted
  // ones.
  template <typename GradientOf>
  void multiply_out(const Sweep& sweep, int64_t boundary, const Destination& to,
                    const GradientOf& gradient_of) const {
    Operands operands = make_operands();
    std::optional<GradientSum> of_input;
    std::optional<GradientSum> of_weight;
    Tensor of_bias;
    if (sweep.wanted.input) {
      of_input.emplace(to.gradients.input,
                       GradientSum::Options{to.positions, to.scale, sweep.are_classes_outer,
                                            sizes_.rows, scratch_bytes()});
    }
    if (sweep.wanted.weight) {
      of_weight.emplace(to.gradients.weight,
                        GradientSum::Options{nullptr, to.scale, !sweep.are_classes_outer,
                                             sizes_.classes, scratch_bytes()});
    }
    if (sweep.wanted.bias) {
      of_bias = call_.result({1, sizes_.classes}, at::kFloat).tensor().zero_();
    }
    for (const Tile tile : tiles_of(sweep, boundary)) {
      const Tensor& gradient = gradient_of(operands, tile);
      for (const Range part : product_parts(tile.classes)) {
        const int64_t offset = part.start - tile.classes.start;
        const Tensor columns = gradient.narrow(1, offset, part.size);
        if (of_input.has_value()) {
          of_input->add(tile.rows, columns,
                        operands.weight.rows(tile.classes).narrow(0, offset, part.size),
                        part.start == 0, part.end() == sizes_.classes);
        }
        if (of_weight.has_value()) {
          of_weight->add(part, columns.t(), operands.input.rows(tile.rows), tile.rows.start == 0,
                         tile.rows.end() == sizes_.rows);
        }
      }
      if (of_bias.defined()) {
        of_bias.narrow(1, tile.classes.start, tile.classes.size)
            .add_(at::sum(gradient, 0, true, at::kFloat));
      }
    }
    if (of_bias.defined()) {
      store_rows(to.gradients.bias, nullptr, of_bias, to.scale);
    }
  }

  const HeadInputs& head_;
  const LossSettings& settings_;
  Call call_;
  HeadSizes<int64_t> sizes_;
  Tile all_;
  Result tokens_, positions_;  // of each row
  Tensor bias_;                // a copy, which is aligned
  KeptBytes kept_;
};

}  // namespace

void head_forward(const HeadInputs& head, const LossSettings& settings, RowSummary* summaries,
                  Normalizers* normalizers) {
  Pass(head, settings).forward(summaries, normalizers);
}

void head_backward(const HeadInputs& head, const LossSettings& settings,
                   const losses::GradientInputs& saved, const HeadGradients& gradients) {
  Pass(head, settings).backward(saved, gradients);
}

}  // namespace onepass::ops
