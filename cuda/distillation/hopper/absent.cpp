// Takes the place of this folder's kernels in a build without them, where nothing calls them.
#include "onepass/core/error.h"
#include "onepass/distillation/fused_products.h"

namespace onepass::losses {
namespace {

[[noreturn]] void refuse() { fail("this build of onepass lacks the fused head"); }

}  // namespace

// NOLINTBEGIN(readability-named-parameter)
void differentiate_products(const CudaContext&, const DivergenceProgram&, const HeadOperands&,
                            const HeadOperands&) {
  refuse();
}
void sum_divergence_in_products(const CudaContext&, const DivergenceProgram&, const HeadOperands&,
                                const HeadOperands&) {
  refuse();
}
void find_top_classes_in_product(const CudaContext&, const TopClasses&, const HeadOperands&,
                                 const RowsView<void>&) {
  refuse();
}
void pick_in_product(const CudaContext&, const SoftmaxProgram&, const Picks&, const HeadOperands&) {
  refuse();
}
// NOLINTEND(readability-named-parameter)

}  // namespace onepass::losses
