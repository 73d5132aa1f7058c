// Takes the place of this folder's kernels in a build without them, where nothing calls them.
#include "onepass/core/error.h"
#include "onepass/distillation/fused_products.h"

namespace onepass::losses {

// NOLINTBEGIN(readability-named-parameter)
void differentiate_products(const CudaContext&, const DivergenceProgram&, const HeadOperands&,
                            const HeadOperands&) {
  fail("this build of onepass lacks the fused head");
}
void find_top_classes_in_product(const CudaContext&, const TopClasses&, const HeadOperands&,
                                 const RowsView<void>&) {
  fail("this build of onepass lacks the fused head");
}
// NOLINTEND(readability-named-parameter)

}  // namespace onepass::losses
