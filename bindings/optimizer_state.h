// Adam's state for one parameter. This table is the only list of its keys: a step gathers and
// checks the state by it, and onepass/optim/_state.py creates, converts and loads the state by it.
//
// Another way to store the state, such as in 8 bits, is a member of StateFormat and rows here.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "onepass/multi_tensor/update.h"
#include "onepass/torch/multi_tensor/optimizer_ops.h"

namespace onepass {

// Which weights get more than rounding to nearest. A master weight comes first.
struct Precision {
  bool bfloat16_has_masters, float16_has_masters, rounds_at_random;

  [[nodiscard]] multi_tensor::Storage storage_of(at::ScalarType weight) const {
    using multi_tensor::Storage;
    if (weight == at::kHalf) {
      return float16_has_masters ? Storage::kMaster : Storage::kNearest;
    }
    if (weight == at::kBFloat16 && bfloat16_has_masters) {
      return Storage::kMaster;
    }
    // It leaves float32 as it is, so a model's float32 weights share a launch with the others.
    return rounds_at_random ? Storage::kStochastic : Storage::kNearest;
  }
};

// All that decides which keys a parameter has, and their dtypes. Parameters that differ only in
// `weight` share a call of the operator, so that must not decide which keys they have.
struct StateFormat {
  at::ScalarType weight;
  multi_tensor::Storage storage;
  bool is_amsgrad;

  [[nodiscard]] bool has_master() const { return storage == multi_tensor::Storage::kMaster; }
  [[nodiscard]] at::ScalarType moments() const { return has_master() ? at::kFloat : weight; }
};

struct StateKey {
  // It gives a tensor its shape and its first value.
  enum class Role : uint8_t {
    kCount,   // one number, from 0, on the device of this rank's part of the parameter
    kMoment,  // a number for each weight, from 0
    kWeight,  // a number for each weight, from that weight
  };
  using Dtype = std::optional<at::ScalarType>;

  const char* name;
  Role role;
  std::vector<at::Tensor> ops::AdamTensors::* list;  // where the operator takes it
  Dtype (*dtype_in)(StateFormat format);             // none if that format lacks this key
};

constexpr StateKey::Dtype only_if(bool is_kept, at::ScalarType dtype) {
  return is_kept ? StateKey::Dtype(dtype) : std::nullopt;
}

// In the order of torch's state dicts.
inline constexpr std::array kStateKeys{
    StateKey{"step", StateKey::Role::kCount, &ops::AdamTensors::steps,
             [](StateFormat) -> StateKey::Dtype { return at::kFloat; }},
    StateKey{"exp_avg", StateKey::Role::kMoment, &ops::AdamTensors::exp_avgs,
             [](StateFormat format) -> StateKey::Dtype { return format.moments(); }},
    StateKey{"exp_avg_sq", StateKey::Role::kMoment, &ops::AdamTensors::exp_avg_sqs,
             [](StateFormat format) -> StateKey::Dtype { return format.moments(); }},
    StateKey{"max_exp_avg_sq", StateKey::Role::kMoment, &ops::AdamTensors::max_exp_avg_sqs,
             [](StateFormat format) { return only_if(format.is_amsgrad, format.moments()); }},
    StateKey{"master_weight", StateKey::Role::kWeight, &ops::AdamTensors::master_weights,
             [](StateFormat format) { return only_if(format.has_master(), at::kFloat); }},
};

}  // namespace onepass
