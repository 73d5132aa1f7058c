// Checks the lists that Adam's operator is given, and finds from them how its state is stored.
#pragma once

#include <c10/util/SmallVector.h>

#include "onepass/multi_tensor/update.h"
#include "onepass/torch/multi_tensor/optimizer_ops.h"

namespace onepass::ops {

// The lists that are in use, in the order of multi_tensor::UpdateLists. Bytes are contiguous.
struct AdamState {
  multi_tensor::Storage storage;
  c10::SmallVector<TensorList, multi_tensor::kMostStates> states;
  c10::SmallVector<TensorList, multi_tensor::kMostMoments> scales;
};

AdamState checked_state(const AdamLists<TensorList>& lists, bool rounds_at_random);

}  // namespace onepass::ops
