// Takes the place of this folder's kernels in a build without them. Only the first is ever called.
#include "onepass/core/error.h"
#include "onepass/losses/factored_rows.h"
#include "onepass/losses/fused_head.h"

namespace onepass::losses {
namespace {

[[noreturn]] void refuse() { fail("this build of onepass lacks the fused head"); }

}  // namespace

bool can_fuse_head(int /*device*/) { return false; }

// NOLINTBEGIN(readability-named-parameter)
void summarize_product(const CudaContext&, const HeadTile&, bool, RowSummary*, const Exponentials&,
                       int64_t) {
  refuse();
}
void differentiate_product(const CudaContext&, const HeadTile&, const ProductGradient&) {
  refuse();
}
void seal_targets(const CudaContext&, const FactoredRows&, const RowsView<void>&) { refuse(); }
void scale_inputs(const CudaContext&, const FactoredRows&, const ScaledInputs&) { refuse(); }
void finish_input_gradient(const CudaContext&, const FactoredRows&, const InputGradient&) {
  refuse();
}
void sum_rows(const CudaContext&, const RowSum&) { refuse(); }
void copy_without_rounding(const CudaContext&, const HeadTile&, const float*, const RowCopy&) {
  refuse();
}
void smooth_weight_gradient(const CudaContext&, const SmoothedGradient&) { refuse(); }
// NOLINTEND(readability-named-parameter)

}  // namespace onepass::losses
