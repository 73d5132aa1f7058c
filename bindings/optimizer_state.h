// Adam's state for one parameter. This table is the only list of its keys: a step gathers and
// checks the state by it, and onepass/optim/_state.py creates, converts and loads the state by it.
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
  bool bfloat16_has_low_bytes, has_codes;

  [[nodiscard]] multi_tensor::Storage storage_of(at::ScalarType weight) const {
    using multi_tensor::Storage;
    if (weight == at::kHalf) {
      return float16_has_masters ? Storage::kMaster : Storage::kNearest;
    }
    if (weight == at::kBFloat16 && bfloat16_has_masters) {
      return Storage::kMaster;
    }
    if (weight == at::kBFloat16 && bfloat16_has_low_bytes) {
      return Storage::kLowByte;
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
  bool is_amsgrad, has_codes;

  [[nodiscard]] constexpr bool has_master() const {
    return storage == multi_tensor::Storage::kMaster;
  }
  [[nodiscard]] bool has_low_byte() const { return storage == multi_tensor::Storage::kLowByte; }
};

struct StateKey {
  // It gives a tensor its shape and its first value.
  enum class Role : uint8_t {
    kCount,    // one number, from 0, on the device of this rank's part of the parameter
    kMoment,   // a number for each weight, from 0
    kWeight,   // a number for each weight, from that weight
    kCodes,    // a moment's byte for each weight, from 0
    kScales,   // a moment's byte for each block of weights, from 0
    kLowByte,  // a byte for each weight, from 0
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

// `kIsMaximum` marks the moment that only AMSGrad has.
template <bool kIsMaximum>
constexpr StateKey::Dtype moment_in(StateFormat format) {
  return only_if(!format.has_codes && (format.is_amsgrad || !kIsMaximum),
                 format.has_master() ? at::kFloat : format.weight);
}

template <bool kIsMaximum>
constexpr StateKey::Dtype bytes_in(StateFormat format) {
  return only_if(format.has_codes && (format.is_amsgrad || !kIsMaximum), at::kByte);
}

// Codes have keys of their own, or torch would load them as if they were the moments' values.
// In the order of torch's state dicts.
inline constexpr std::array kStateKeys{
    StateKey{"step", StateKey::Role::kCount, &ops::AdamTensors::steps,
             [](StateFormat) -> StateKey::Dtype { return at::kFloat; }},
    StateKey{"exp_avg", StateKey::Role::kMoment, &ops::AdamTensors::exp_avgs, moment_in<false>},
    StateKey{"exp_avg_sq", StateKey::Role::kMoment, &ops::AdamTensors::exp_avg_sqs,
             moment_in<false>},
    StateKey{"max_exp_avg_sq", StateKey::Role::kMoment, &ops::AdamTensors::max_exp_avg_sqs,
             moment_in<true>},
    StateKey{"exp_avg_codes", StateKey::Role::kCodes, &ops::AdamTensors::exp_avgs, bytes_in<false>},
    StateKey{"exp_avg_scales", StateKey::Role::kScales, &ops::AdamTensors::exp_avg_scales,
             bytes_in<false>},
    StateKey{"exp_avg_sq_codes", StateKey::Role::kCodes, &ops::AdamTensors::exp_avg_sqs,
             bytes_in<false>},
    StateKey{"exp_avg_sq_scales", StateKey::Role::kScales, &ops::AdamTensors::exp_avg_sq_scales,
             bytes_in<false>},
    StateKey{"max_exp_avg_sq_codes", StateKey::Role::kCodes, &ops::AdamTensors::max_exp_avg_sqs,
             bytes_in<true>},
    StateKey{"max_exp_avg_sq_scales", StateKey::Role::kScales,
             &ops::AdamTensors::max_exp_avg_sq_scales, bytes_in<true>},
    StateKey{"master_weight", StateKey::Role::kWeight, &ops::AdamTensors::master_weights,
             [](StateFormat format) { return only_if(format.has_master(), at::kFloat); }},
    StateKey{"weight_low_byte", StateKey::Role::kLowByte, &ops::AdamTensors::low_bytes,
             [](StateFormat format) { return only_if(format.has_low_byte(), at::kChar); }},
};

}  // namespace onepass
