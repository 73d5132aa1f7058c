// Half-precision products through cuBLASLt. Unlike torch's, they can keep their float32 sums, and
// can be scaled by a number that is only on the device.
#include <cublasLt.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "launch.cuh"
#include "onepass/losses/matrices.h"

namespace onepass::losses {
namespace {

void check(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) {
    fail(action, " failed: ", cublasLtGetStatusString(status));
  }
}

bool lacks_a_kernel(cublasStatus_t status) {
  return status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH;
}

// One for each device. They are never destroyed: at exit, CUDA may be gone first.
cublasLtHandle_t library_handle() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  const int device = cuda::current_device();
  const std::scoped_lock lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (handle == nullptr) {
    check(cublasLtCreate(&handle), "starting cuBLAS");
  }
  return handle;
}

cudaDataType_t cuda_type(DType dtype) {
  if (dtype == DType::kFloat32) {
    return CUDA_R_32F;
  }
  return dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F;
}

// cuBLAS is column-major, so it sees the transpose of a matrix whose rows are runs of memory.
class Stored {
 public:
  Stored(Elements<const void> elements, int64_t runs, int64_t run_length, int64_t run_stride) {
    // A single run has no stride of its own; this one does not spoil the alignment.
    const int64_t stride = runs > 1 ? run_stride : ceil_div(run_length, 8) * 8;
    check(cublasLtMatrixLayoutInit(&layout_, cuda_type(elements.dtype), run_length, runs, stride),
          "describing a matrix");
    const uint64_t offsets = reinterpret_cast<uintptr_t>(elements.data) |
                             static_cast<uint64_t>(stride * size_of(elements.dtype)) | 256;
    alignment_ = static_cast<uint32_t>(offsets & -offsets);
  }

  cublasLtMatrixLayout_t layout() { return &layout_; }
  [[nodiscard]] uint32_t alignment() const { return alignment_; }

 private:
  cublasLtMatrixLayoutOpaque_t layout_{};
  uint32_t alignment_;
};

bool has_row_runs(const StridedView<const void, 2>& matrix) { return matrix.strides[1] <= 1; }

Stored stored(const StridedView<const void, 2>& matrix) {
  const int outer = has_row_runs(matrix) ? 0 : 1;
  return {matrix, matrix.sizes[outer], matrix.sizes[1 - outer], matrix.strides[outer]};
}

cublasOperation_t operation(const StridedView<const void, 2>& matrix) {
  return has_row_runs(matrix) ? CUBLAS_OP_N : CUBLAS_OP_T;
}

cublasLtMatmulDescOpaque_t describe(const HalfProduct& product) {
  cublasLtMatmulDescOpaque_t description{};
  check(cublasLtMatmulDescInit(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "describing a product");
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(cublasLtMatmulDescSetAttribute(&description, attribute, static_cast<void*>(&value),
                                         sizeof(value)),
          "describing a product");
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, operation(product.right));
  set(CUBLASLT_MATMUL_DESC_TRANSB, operation(product.left));
  if (product.scale != nullptr) {
    set(CUBLASLT_MATMUL_DESC_POINTER_MODE, CUBLASLT_POINTER_MODE_DEVICE);
  }
  if (product.bias != nullptr) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, product.bias);
  }
  return description;
}

using Choice = cublasLtMatmulHeuristicResult_t;

int32_t setting_of(const Choice& choice, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  int32_t value = 0;
  check(
      cublasLtMatmulAlgoConfigGetAttribute(&choice.algo, attribute, &value, sizeof(value), nullptr),
      "planning a product");
  return value;
}

struct TileShape {
  int64_t columns, rows;
};

// On Hopper, a block with one of these tiles works on two in turn, and stores one while it sums the
// other. With a larger tile its tensor cores wait for the store.
std::optional<TileShape> overlapping_tile([[maybe_unused]] const Choice& choice) {
#if CUBLAS_VER_MAJOR >= 13
  switch (setting_of(choice, CUBLASLT_ALGO_CONFIG_TILE_ID)) {
    case CUBLASLT_MATMUL_TILE_128x160:
      return TileShape{128, 160};
    case CUBLASLT_MATMUL_TILE_160x128:
      return TileShape{160, 128};
    case CUBLASLT_MATMUL_TILE_168x128:
      return TileShape{168, 128};
    case CUBLASLT_MATMUL_TILE_128x176:
      return TileShape{128, 176};
    case CUBLASLT_MATMUL_TILE_176x128:
      return TileShape{176, 128};
    default:
      break;
  }
#endif
  return std::nullopt;
}

// The results that the busiest multiprocessor makes.
int64_t longest_share(const HalfProduct& product, TileShape tile) {
  const int64_t tiles =
      ceil_div(product.out.columns, tile.columns) * ceil_div(product.out.rows, tile.rows);
  return ceil_div(tiles, cuda::device_attribute(cudaDevAttrMultiProcessorCount)) * tile.columns *
         tile.rows;
}

// cuBLAS's ranking underrates the stores of a large result whose sums are short. Measured on an
// H100, overlapping them takes 2 to 5% off the whole loss.
bool is_slowed_by_stores(const HalfProduct& product) {
  constexpr int64_t kLargeResult = 1 << 24;
  constexpr int64_t kShortSumPerByte = 2048;
  return product.out.rows * product.out.columns >= kLargeResult &&
         product.left.sizes[1] <= kShortSumPerByte * size_of(product.out.dtype) &&
         cuda::device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
}

// Where cuBLAS 13.1 splits a sum on Hopper, it rounds the number of terms in a piece down before it
// rounds that up to whole steps. If the two then agree, the last few terms are in no piece: a sum
// of 4,225 terms lacks its last, in torch's products too.
bool may_drop_terms(const HalfProduct& product, const Choice& choice) {
  constexpr int64_t kShortestStep = 8;
  const int64_t terms = product.left.sizes[1];
  const int64_t pieces = setting_of(choice, CUBLASLT_ALGO_CONFIG_SPLITK_NUM);
  return pieces > 1 && terms % pieces != 0 && terms / pieces % kShortestStep == 0;
}

// By rule, never by a race: results must repeat bit for bit.
std::optional<Choice> choose(const HalfProduct& product, cublasLtMatmulDesc_t description,
                             Stored& first, Stored& second, Stored& out, bool may_split) {
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference), "planning a product");
  const auto set = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
          "planning a product");
  };
  set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, product.max_scratch_bytes);
  // A long sum that is split must be joined in float32, and in a fixed order.
  set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
      may_split ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE);
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, first.alignment());
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, second.alignment());
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out.alignment());
  set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out.alignment());
  std::array<Choice, 12> ranking{};
  const int wanted = is_slowed_by_stores(product) ? static_cast<int>(ranking.size()) : 1;
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      library_handle(), description, first.layout(), second.layout(), out.layout(), out.layout(),
      &preference, wanted, ranking.data(), &found);
  if (lacks_a_kernel(status) || (status == CUBLAS_STATUS_SUCCESS && found == 0)) {
    return std::nullopt;
  }
  check(status, "planning a product");
  Choice best = ranking[0];
  int64_t to_beat = std::numeric_limits<int64_t>::max();
  for (const Choice& choice : std::span(ranking).first(found)) {
    const std::optional<TileShape> tile = overlapping_tile(choice);
    if (tile.has_value() && setting_of(choice, CUBLASLT_ALGO_CONFIG_SPLITK_NUM) <= 1 &&
        setting_of(choice, CUBLASLT_ALGO_CONFIG_ID) ==
            setting_of(ranking[0], CUBLASLT_ALGO_CONFIG_ID) &&
        longest_share(product, *tile) < to_beat) {
      best = choice;
      to_beat =
          longest_share(product, *tile) / 32 * 31;  // the ranking holds unless one is clearly less
    }
  }
  return best;
}

// cuBLASLt's manual asks for more alignment than Scratch promises.
void* aligned_workspace(Scratch& scratch, size_t bytes) {
  constexpr size_t kAlignment = 256;
  if (bytes == 0) {
    return nullptr;
  }
  size_t room = bytes + kAlignment;
  void* start = scratch.array<std::byte>(static_cast<int64_t>(room));
  return std::align(kAlignment, bytes, start, room);
}

}  // namespace

// It computes the transpose of `out`, so the right matrix comes first.
bool multiply(const CudaContext& context, const HalfProduct& product) {
  const RowsView<void>& result = product.out;
  Stored first = stored(product.right);
  Stored second = stored(product.left);
  Stored out({result.data, result.dtype}, result.rows, result.columns, result.offsets[1]);
  cublasLtMatmulDescOpaque_t description = describe(product);
  std::optional<Choice> choice = choose(product, &description, first, second, out, true);
  if (choice.has_value() && may_drop_terms(product, *choice)) {
    choice = choose(product, &description, first, second, out, false);
  }
  if (!choice.has_value() || may_drop_terms(product, *choice)) {
    return false;
  }

  const float one = 1;
  const float kept_share = product.adds ? 1 : 0;
  const float* alpha = &one;
  const float* beta = &kept_share;
  if (product.addend != nullptr) {
    alpha = product.scale;
    beta = product.addend_scale;
  } else if (product.scale != nullptr) {
    auto* zero = context.scratch.array<float>(1);  // both must be on the device
    cuda::check(cudaMemsetAsync(zero, 0, sizeof(float), context.stream), "clearing a number");
    alpha = product.scale;
    beta = zero;
  }
  const cublasStatus_t status = cublasLtMatmul(
      library_handle(), &description, alpha, product.right.data, first.layout(), product.left.data,
      second.layout(), beta, product.addend != nullptr ? product.addend : result.data, out.layout(),
      result.data, out.layout(), &choice->algo,
      aligned_workspace(context.scratch, choice->workspaceSize), choice->workspaceSize,
      context.stream);
  if (lacks_a_kernel(status)) {
    return false;
  }
  check(status, "multiplying matrices");
  return true;
}

}  // namespace onepass::losses
