#include "onepass/torch/distillation/row_head.h"

#include <algorithm>

#include "onepass/distillation/fused_products.h"
#include "onepass/torch/build.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/losses/head_storage.h"

namespace onepass::ops {
namespace {
namespace row_head {

int64_t bytes_of(at::ScalarType dtype) { return static_cast<int64_t>(at::elementSize(dtype)); }

RowSizes<SymInt> sizes_of(const RowHeads& heads) {
  const RowChoices& choices = heads.choices;
  RowSizes<SymInt> sizes{heads.tokens(),
                         choices.rows,
                         heads.classes,
                         heads.student.input.sym_size(-1),
                         bytes_of(choices.precision),
                         0,
                         0,
                         0};
  const auto add = [&](const Head& head, at::ScalarType precision) {
    const SymInt bytes = head.input.sym_size(-1) * bytes_of(precision);
    ++sizes.models;
    sizes.operand_bytes += bytes;
    sizes.copied_bytes += is_operand(head.linear_weight, precision, false) ? 0 : bytes;
  };
  add(heads.student, choices.precision);
  if (heads.teacher != nullptr) {
    add(*heads.teacher, choices.teacher_precision);
  }
  return sizes;
}

RowSizes<int64_t> known_sizes(const RowHeads& heads, int64_t rows) {
  const RowSizes<SymInt> sizes = sizes_of(heads);
  return {sizes.tokens.expect_int(),
          rows,
          sizes.classes.expect_int(),
          sizes.hidden.expect_int(),
          sizes.element_bytes,
          sizes.models,
          sizes.operand_bytes.expect_int(),
          sizes.copied_bytes.expect_int()};
}

RowCount count_of(const OptionalTensor& count, int64_t tokens) {
  return count.has_value() ? read_count(*count, tokens, tokens) : RowCount{tokens, false};
}

std::vector<LinearLayer> layers_of(const RowHeads& heads) {
  const int64_t classes = heads.classes.expect_int();
  std::vector layers{heads.student.layer(heads.choices.precision, classes)};
  if (heads.teacher != nullptr) {
    layers.push_back(heads.teacher->layer(heads.choices.teacher_precision, classes));
  }
  return layers;
}

// The part for the classes that count. The rest is zeroed.
Tensor without_padding(const Tensor& gradient, int64_t classes) {
  if (gradient.numel() == 0) {
    return {};
  }
  gradient.slice(0, classes).zero_();
  return gradient.narrow(0, 0, classes);
}

}  // namespace row_head
}  // namespace

RowChoices RowChoices::make(const char* op, const Head& student, const Head* teacher,
                            const KeptTokens& kept, std::optional<int64_t> max_workspace_bytes) {
  const at::ScalarType precision =
      product_precision(op, student.input, "linear_weight", student.linear_weight);
  const at::ScalarType teacher_precision =
      teacher != nullptr
          ? product_precision(op, teacher->input, "teacher_weight", teacher->linear_weight)
          : precision;
  const OptionalTensor count = kept.count(student.input);
  SymInt rows = product_of(student.token_shape());
  if (count.has_value() && !is_traced(*count)) {
    rows = row_head::count_of(count, rows.expect_int()).count;
  }
  return {count, precision, teacher_precision, student.wanted().bits(), rows, max_workspace_bytes};
}

Result RowHeads::make_kept(const Call& call, bool can_keep) const {
  const SymInt bytes =
      can_keep && choices.wanted != 0
          ? RowPlan(choices.max_workspace_bytes).kept_bytes(row_head::sizes_of(*this))
          : 0;
  return call.result({bytes.max(0) + kSpareBytes}, at::kByte);
}

std::vector<RankFact> RowHeads::facts() const {
  const auto number = [](int64_t value) { return static_cast<double>(value); };
  const Head& other = teacher != nullptr ? *teacher : student;
  return {{"hidden sizes", number(student.input.size(-1))},
          {"hidden sizes of the teacher", number(other.input.size(-1))},
          {"dtypes", number(row_head::sizes_of(*this).operand_bytes.expect_int()), false},
          {"values of temperature", temperature},
          {"values of softcap", student.softcap.value_or(0)},
          {"values of logit_scale", student.logit_scale},
          {"values of teacher_softcap", other.softcap.value_or(0)},
          {"values of teacher_logit_scale", other.logit_scale},
          {"values of max_workspace_bytes", number(choices.max_workspace_bytes.value_or(0))},
          {"needs for the gradient of input", Wanted::from_bits(choices.wanted).input ? 1.0 : 0.0}};
}

LayerGradients LayerGradients::make(const Call& call, const RowHeads& heads, int64_t needed) {
  TORCH_CHECK_VALUE((needed & ~heads.choices.wanted) == 0, "onepass.", heads.op,
                    ": backward needs a gradient that forward was not asked for");
  const Wanted needs = Wanted::from_bits(needed);
  const Head& head = heads.student;
  const auto like = [&](bool is_needed, const Tensor& tensor) {
    return call.result_if(is_needed, tensor.sym_sizes(), tensor.scalar_type()).tensor();
  };
  return {like(needs.input, head.input), like(needs.weight, head.linear_weight),
          like(needs.bias && head.linear_bias.has_value(), head.linear_bias.value_or(head.input))};
}

// Each model's product, and room for one tile of their logits.
class RowPass::Logits {
 public:
  Logits(const RowPass& pass, const std::vector<TileWalk>& walks)
      : pass_(pass), buffer_(pass.layers_.front().input.device(), at::kFloat) {
    for (const TileWalk& walk : walks) {
      products_.push_back(walk.product());
    }
  }

  // Backward shares the student's product, and so its operands, with the gradients' products.
  losses::RowTile find(Tile tile, int64_t most_classes, LogitProduct* of_student = nullptr) {
    const int64_t rows = tile.rows.size;
    both_.reset();
    both_ = buffer_.matrix(pass_.sizes_.models * rows, tile.classes.size,
                           padded_classes(tile.classes.size));
    Call call(both_.device());
    losses::RowTile found = pass_.place(tile);
    for (int64_t model = 0; model < pass_.sizes_.models; ++model) {
      LogitProduct& product = model == 0 && of_student != nullptr ? *of_student : products_[model];
      const Tensor logits = both_.narrow(0, model * rows, rows);
      for (const Range classes : split(tile.classes, most_classes)) {
        product.store({tile.rows, classes},
                      logits.narrow(1, classes.start - tile.classes.start, classes.size));
      }
      (model == 0 ? found.student : found.teacher) = call.read_rows(logits);
    }
    return found;
  }

  [[nodiscard]] Tensor of_student() const {
    return both_.narrow(0, 0, both_.size(0) / pass_.sizes_.models);
  }
  LogitProduct& teachers_product() { return products_.back(); }

 private:
  const RowPass& pass_;
  MatrixBuffer buffer_;
  Tensor both_;
  std::vector<LogitProduct> products_;
};

void RowPass::check(const RowHeads& heads, const Call& call) {
  const RowChoices& choices = heads.choices;
  const int64_t tokens = heads.tokens().expect_int();
  RowPlan(choices.max_workspace_bytes).check(heads.op, row_head::known_sizes(heads, tokens));
  TORCH_CHECK(!call.is_capturing() || tokens == 0 || !choices.count.has_value() ||
                  choices.count->item<int64_t>() == kUnknownCount,
              "onepass.", heads.op, ": a CUDA graph must capture the whole operator");
}

RowPass::RowPass(const RowHeads& heads, const losses::Labels& labels, const Shard& shard,
                 const Tensor& kept)
    : plan_(heads.choices.max_workspace_bytes),
      layers_(row_head::layers_of(heads)),
      shard_(shard),
      call_(heads.student.input.device()),
      rows_(call_, labels, row_head::count_of(heads.choices.count, labels.tokens)),
      sizes_(row_head::known_sizes(heads, rows_.count())),
      all_rows_{
          .student_levels = heads.student.levels(heads.temperature),
          .teacher_levels =
              (heads.teacher != nullptr ? *heads.teacher : heads.student).levels(heads.temperature),
          .labels = labels,
          .tokens = rows_.tokens(),
          .may_drop_rows = heads.choices.count.has_value() &&
                           heads.choices.count->item<int64_t>() == kUnknownCount,
          .first_class = shard.first_class},
      kept_bytes_(kept),
      coefficients_(call_.result({2, rows_.count()}, at::kFloat)) {
  const int64_t classes =
      kept_classes({sizes_.rows, sizes_.hidden, sizes_.classes, sizes_.element_bytes, false},
                   std::max<int64_t>(kept.numel() - kSpareBytes, 0));
  kept_ =
      matrix_in(kept, 0, heads.choices.precision, sizes_.rows, classes, padded_classes(classes));
}

losses::RowTile RowPass::place(Tile tile) const {
  losses::RowTile placed = all_rows_;
  placed.first_row = tile.rows.start;
  placed.first_class += tile.classes.start;
  return placed;
}

bool RowPass::can_fuse() const {
  return std::ranges::all_of(layers_, [](const LinearLayer& layer) {
    return layer.precision == at::kBFloat16 && has_fused_head(layer.input.device());
  });
}

std::vector<TileWalk> RowPass::walks(bool is_fused, int64_t max_scratch_bytes) const {
  std::vector<TileWalk> all;
  for (LinearLayer layer : layers_) {
    layer.is_fused = is_fused;
    all.emplace_back(layer, rows_, max_scratch_bytes);
  }
  return all;
}

losses::RowTile RowPass::with_kept(losses::RowTile tile, Range rows) const {
  if (keeps_gradient()) {
    tile.gradient = Call::write_rows(kept_.narrow(0, rows.start, rows.size));
  }
  return tile;
}

losses::RowTile RowPass::kept_tile() const { return with_kept(all_rows_, {0, rows()}); }

// A result may not depend on what its memory held before.
void RowPass::clear_padding() const {
  const int64_t stride = padded_classes(kept_.size(1));
  matrix_in(kept_bytes_, 0, kept_.scalar_type(), rows(), stride, stride)
      .slice(1, kept_.size(1))
      .zero_();
  kept_bytes_.slice(0, rows() * stride * sizes_.element_bytes).zero_();
}

void RowPass::for_each_chunk(const VisitChunk& visit) const {
  clear_padding();
  const std::vector<TileWalk> all = walks(false, plan_.forward_scratch_bytes());
  const bool copies_inputs =
      std::ranges::any_of(all, [](const TileWalk& walk) { return walk.sizes().copies_input; });
  const RowPlan::Chunks chunks =
      plan_.chunks(sizes_, kept_bytes_.numel(), copies_inputs, shard_.classes(0));
  Logits logits(*this, all);
  for (const Range chunk : split({0, rows()}, chunks.rows)) {
    const losses::RowTile tile = logits.find({chunk, {0, sizes_.classes}}, chunks.classes);
    visit(with_kept(tile, chunk), logits.of_student());
  }
}

bool RowPass::for_each_fused_chunk(const VisitFused& visit) const {
  if (!can_fuse() || shard_.is_split()) {
    return false;
  }
  const TileWalk walk = walks(true, 0).front();
  const int64_t most_rows = plan_.fused_rows(walk.sizes(), sizes_.tokens, kept_bytes_.numel());
  if (most_rows == 0) {
    return false;
  }
  clear_padding();
  LogitProduct product = walk.product();
  for (const Range chunk : split({0, rows()}, most_rows)) {
    const Tile tile{chunk, {0, sizes_.classes}};
    Call call(kept_.device());
    visit(call, with_kept(place(tile), chunk), product.operands(call, tile));
  }
  return true;
}

bool RowPass::for_each_fused_pair(const VisitFusedPair& visit) const {
  if (!can_fuse() || shard_.is_split() || keeps_gradient()) {
    return false;
  }
  const std::vector<TileWalk> both = walks(true, 0);
  const HeadSizes<int64_t>& student = both.front().sizes();
  const HeadSizes<int64_t>& teacher = both.back().sizes();
  if (student.copies_weight || teacher.copies_weight) {
    return false;
  }
  clear_padding();
  std::array products{both.front().product(), both.back().product()};
  const bool copies_inputs = student.copies_input || teacher.copies_input;
  for (const Range chunk : split({0, rows()}, plan_.fused_pair_rows(sizes_, copies_inputs))) {
    const Tile tile{chunk, {0, sizes_.classes}};
    Call call(kept_.device());
    visit(call, place(tile), {products[0].operands(call, tile), products[1].operands(call, tile)});
  }
  return true;
}

void RowPass::for_each_tile(int64_t most_rows, const VisitTile& visit) const {
  if (rows() == 0) {
    return;
  }
  const TileWalk walk = walks(can_fuse(), plan_.backward_scratch_bytes()).front();
  LogitProduct product = walk.product();
  MatrixBuffer buffer(walk.layer().input.device(), at::kFloat);
  HeadSizes<int64_t> sizes = walk.sizes();
  sizes.rows = std::min(sizes.rows, most_rows);
  sizes.more_per_logit = int64_t{sizeof(float)} - sizes.element_bytes;
  for (const Tile tile : walk.tiles(plan_sweeps(sizes, {}, plan_.tile_room(sizes_)).front(), 0)) {
    const Tensor logits =
        buffer.matrix(tile.rows.size, tile.classes.size, padded_classes(tile.classes.size));
    if (!product.is_fused()) {
      product.store(tile, logits);
    }
    Call call(logits.device());
    losses::RowTile placed = place(tile);
    placed.student = call.read_rows(logits);
    visit(placed, tile, product, logits);
  }
}

losses::RowCoefficients RowPass::coefficients() const {
  return {coefficients_.data<float>(), coefficients_.data<float>() + rows()};
}

int64_t RowPass::backward_room() const { return plan_.backward_room(sizes_, kept_bytes_.numel()); }

std::vector<Sweep> RowPass::backward_sweeps(const std::vector<TileWalk>& walks,
                                            Wanted wanted) const {
  HeadSizes<int64_t> sizes = walks.front().sizes();
  if (kept_.size(1) == sizes.classes && !sizes.copies_weight) {
    // Two, so that the first one's buffers are gone before the second needs any.
    return {{{.input = wanted.input}, false, sizes.rows, sizes.classes},
            {{.weight = wanted.weight, .bias = wanted.bias}, false, sizes.rows, sizes.classes}};
  }
  sizes.more_per_logit = sizes.is_fused ? 0 : sizes_.models * int64_t{sizeof(float)};
  sizes.more_per_row = keeps_gradient() ? sizes.hidden * sizes.element_bytes : 0;
  if (sizes_.models > 1) {
    const HeadSizes<int64_t>& teacher = walks.back().sizes();
    sizes.more_per_row += teacher.copies_input ? teacher.hidden * teacher.element_bytes : 0;
    sizes.more_per_class = teacher.copies_weight ? teacher.hidden * teacher.element_bytes : 0;
  }
  return plan_sweeps(sizes, wanted,
                     backward_room() - (sizes.is_fused ? losses::kHandoverBytes : 0));
}

void RowPass::multiply_out(const LayerGradients& gradients,
                           const std::function<void(const Missing&)>& differentiate) {
  const HeadGradients out{
      gradients.input.numel() > 0 ? gradients.input.view({sizes_.tokens, sizes_.hidden}) : Tensor(),
      row_head::without_padding(gradients.linear_weight, rows() > 0 ? sizes_.classes : 0),
      row_head::without_padding(gradients.linear_bias, rows() > 0 ? sizes_.classes : 0)};
  if (out.input.defined() && rows_.is_packed()) {
    out.input.zero_();
  }
  if (rows() == 0) {
    return;
  }

  // What was kept cannot take in the coefficients, so then the small matrices do.
  const Result scale = call_.result({}, at::kFloat);
  const losses::ShareScale share{{rows()}, coefficients(), !keeps_gradient(), scale.data<float>()};
  call_.run([&](const auto& context) { losses::run_row_step(context, share); });
  GradientDestination to{out, rows_.packed_positions(), scale.data<float>(), nullptr,
                         keeps_gradient() ? coefficients_.tensor().select(0, 0) : Tensor()};

  // Each rank has a part of the input's gradient, and they are added before the one rounding.
  const bool is_partial = shard_.is_split() && out.input.defined();
  if (is_partial) {
    to.gradients.input = call_.result({rows(), sizes_.hidden}, at::kFloat).tensor();
    to.positions = nullptr;
  }
  // A fused pair of products needs no room for logits, but some of its own.
  constexpr int64_t kLeastForTiles = 12 << 20;
  const bool is_fused = sizes_.models > 1 && kept_.size(1) < sizes_.classes && can_fuse() &&
                        backward_room() >= losses::kHandoverBytes + kLeastForTiles;
  const std::vector<TileWalk> all = walks(is_fused, plan_.backward_scratch_bytes());
  const TileWalk& walk = all.front();
  for (const Sweep& sweep : backward_sweeps(all, out.wanted())) {
    TileBuffer buffer(walk.layer());
    Logits logits(*this, all);
    walk.multiply_out(sweep, kept_.size(1), to, [&](LogitProduct& product, Tile tile) {
      if (tile.classes.start < kept_.size(1)) {
        return kept_.narrow(0, tile.rows.start, tile.rows.size)
            .narrow(1, tile.classes.start, tile.classes.size);
      }
      Tensor gradient = buffer.for_tile(tile);
      const auto complete = [&](losses::RowTile part) {
        part.gradient = Call::write_rows(gradient);
        part.factors = coefficients().factors;
        return part;
      };
      Missing missing{
          complete(place(tile)), gradient, keeps_gradient() ? nullptr : coefficients().coefficients,
          [&] { return complete(logits.find(tile, tile.classes.size, &product)); }, nullptr};
      if (is_fused) {
        missing.operands = [&](Call& call) {
          return std::array{product.operands(call, tile),
                            logits.teachers_product().operands(call, tile)};
        };
      }
      differentiate(missing);
      return gradient;
    });
  }
  if (is_partial) {
    sum_over_ranks(shard_.group, to.gradients.input);
    store_rows(out.input, rows_.packed_positions(), to.gradients.input, nullptr);
  }
}

}  // namespace onepass::ops
