// One step of Adam on the Gaussians, on the GPU. One launch updates every tensor: a block takes
// either some rows of the colours or a chunk of a dense tensor. The first kind waits on scattered
// loads and the second on memory's full speed, so the two are spread evenly over the grid.
#include "block_team.cuh"
#include "onepass/splatting/step.h"
#include "splatting/chosen_rows.cuh"

namespace onepass::splatting {
namespace {

constexpr int kChunk = 2 * kBlockThreads * kQuad;

// Counting the colours' blocks first: the first block of each dense tensor, and then the end.
using FirstBlocks = std::array<int64_t, kMostDenseTensors + 1>;

// Adam's two moments, beside the values.
struct Quads {
  Quad values, means, squares;

  __device__ Quads(const Trained<float>& tensor, int64_t place, int64_t left)
      : values(load_quad(tensor.values + place, left)),
        means(load_quad(tensor.means + place, left)),
        squares(load_quad(tensor.squares + place, left)) {}

  // Calls `body(value, moments)`.
  template <typename Body>
  __device__ void change(int index, const Body& body) {
    std::array moments{means[index], squares[index]};
    body(values[index], moments.data());
    means[index] = moments[0];
    squares[index] = moments[1];
  }

  __device__ void store(const Trained<float>& tensor, int64_t place, int64_t left) const {
    store_quad(tensor.values + place, left, values);
    store_quad(tensor.means + place, left, means);
    store_quad(tensor.squares + place, left, squares);
  }
};

__device__ void train_colors(const TrainingStep& step, int64_t first) {
  __shared__ ChosenRows chosen;
  __shared__ std::array<std::array<float, 2>, 2> corrections;
  if (const int tensor = kBlockThreads - 1 - cuda::thread_index(); tensor < 2) {
    const Rule::Step adam = step.of_coefficients[tensor].next();
    corrections[tensor] = {adam.step_size, adam.unbias_root};
  }
  chosen.choose(step.coefficients, first, [&](int row) {
    const int age = step.coefficients.ages[first + row];
    return step.admit(first + row, age, chosen.values[row].data()) ? age : ChosenRows::kNotChosen;
  });
  chosen.walk([&](const Piece& piece) {
    const Trained<float>& tensor = step.coefficients.tensors[piece.tensor];
    const Update& update = step.of_coefficients[piece.tensor];
    Quads quads(tensor, piece.place, piece.left);
    const Quad dense =
        update.gradient != nullptr ? load_quad(update.gradient + piece.place, piece.left) : Quad{};
    const Rule rule = update.rule;
    const Rule::Step adam{rule, 1, corrections[piece.tensor][0], corrections[piece.tensor][1]};
    const bool is_trained = update.steps != nullptr;
    chosen.for_each_value(piece, [&](int index, int row, int column) {
      quads.change(index, [&](float& value, float* moments) {
        const ChosenRows::Missed missed = chosen.missed[piece.tensor][row];
        missed.make_up(value, moments);
        if (is_trained) {
          adam(value, chosen.values[row][column] + dense[index], moments);
        }
      });
    });
    quads.store(tensor, piece.place, piece.left);
  });
}

__device__ void train_dense(const TrainingStep& step, int tensor, int64_t first) {
  const Update& update = step.of_dense[tensor];
  const Rule::Step adam = update.next();
#pragma unroll 1
  for (int offset = cuda::thread_index() * kQuad; offset < kChunk;
       offset += kBlockThreads * kQuad) {
    const int64_t place = first + offset;
    const int64_t left = step.dense_size(tensor) - place;
    Quads quads(step.dense[tensor], place, left);
    const Quad gradients = load_quad(update.gradient + place, left);
#pragma unroll
    for (int index = 0; index < kQuad; ++index) {
      quads.change(index,
                   [&](float& value, float* moments) { adam(value, gradients[index], moments); });
    }
    quads.store(step.dense[tensor], place, left);
  }
}

__global__ void __launch_bounds__(kBlockThreads, kBlocksAtOnce)
    train_kernel(const __grid_constant__ TrainingStep step,
                 const __grid_constant__ FirstBlocks first_blocks) {
  const int64_t of_colors = first_blocks[0];
  const int64_t blocks = first_blocks[step.dense_count];
  const int64_t colors_before = cuda::block_index() * of_colors / blocks;
  if ((cuda::block_index() + 1) * of_colors / blocks > colors_before) {
    train_colors(step, colors_before * kBlockRows);
    return;
  }
  const int64_t block = of_colors + cuda::block_index() - colors_before;
  int tensor = 0;
  while (block >= first_blocks[tensor + 1]) {
    ++tensor;
  }
  train_dense(step, tensor, (block - first_blocks[tensor]) * kChunk);
}

}  // namespace

void train(const CudaContext& context, const TrainingStep& step) {
  FirstBlocks first_blocks{step.trains_colors() ? ceil_div(step.coefficients.rows, kBlockRows) : 0};
  for (int tensor = 0; tensor < step.dense_count; ++tensor) {
    first_blocks[tensor + 1] = first_blocks[tensor] + ceil_div(step.dense_size(tensor), kChunk);
  }
  cuda::launch(context, train_kernel, first_blocks[step.dense_count], {kBlockThreads}, step,
               first_blocks);
  const CountStep count{step};
  run_teams(context, count.tasks(), count);
}

}  // namespace onepass::splatting
