// Sorts an optimiser's parameters, gradients and state into the lists that its operators take.
//
// In Python this walk would take longer than the GPU's whole step on a LoRA's hundreds of small
// tensors. Nothing is kept between steps, so callers may replace any parameter, gradient or state.
#include "optimizer.h"

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "onepass/multi_tensor/update.h"
#include "onepass/torch/checks.h"
#include "onepass/torch/multi_tensor/optimizer_ops.h"
#include "onepass/torch/multi_tensor/tensor_list.h"
#include "onepass/torch/ownership.h"
#include "optimizer_state.h"

namespace onepass {
namespace {

namespace py = pybind11;
using at::Tensor;
using multi_tensor::Storage;

py::str interned(const char* text) {
  return py::reinterpret_steal<py::str>(PyUnicode_InternFromString(text));
}

// Made once, since a small step would notice, and never freed, since Python may end first.
const std::array<PyObject*, kStateKeys.size()>& key_names() {
  static const auto kNames = [] {
    std::array<PyObject*, kStateKeys.size()> names{};
    std::ranges::transform(kStateKeys, names.begin(), PyUnicode_InternFromString, &StateKey::name);
    return names;
  }();
  return kNames;
}

// The attribute that holds a DTensor's shard is private to torch, so Python supplies its name.
struct Shards {
  py::str attribute;

  [[nodiscard]] bool is_dtensor(const Tensor& tensor) const {
    return tensor.key_set().has(c10::DispatchKey::Python) &&
           py::hasattr(py::cast(tensor), attribute);
  }

  [[nodiscard]] Tensor local_part(const Tensor& tensor) const {
    return is_dtensor(tensor) ? py::cast(tensor).attr(attribute).cast<Tensor>() : tensor;
  }
};

// A parameter that has a gradient.
struct Member {
  py::handle group, object;
  Tensor parameter, gradient;
  int64_t position;
};

// What one call of the operator takes.
struct Batch {
  py::object group;
  at::Device device;
  Storage storage;
  bool is_sharded;
  c10::SmallVector<uint8_t, kStateKeys.size()> keys;  // its rows of kStateKeys
  ops::AdamTensors tensors;
  std::vector<Tensor> dtensors;
};

// Finds each parameter's state, and has Python complete one that is new or not in step.
class States {
 public:
  States(const py::dict& states, py::function complete, Shards shards)
      : complete_(std::move(complete)), shards_(std::move(shards)) {
    // Indexing the dict would call Tensor.__hash__, which is Python.
    by_parameter_.reserve(states.size());
    for (const auto& [parameter, state] : states) {
      by_parameter_.emplace(parameter.ptr(), state.ptr());
    }
  }

  void add_to(Batch& batch, const Member& member) const {
    const auto known = by_parameter_.find(member.object.ptr());
    if (known == by_parameter_.end() || !try_to_add(batch, member, known->second)) {
      TORCH_CHECK_TYPE(try_to_add(batch, member, complete_(member.object, member.group).ptr()),
                       "onepass.optim: a parameter's state holds something other than tensors");
    }
  }

 private:
  bool try_to_add(Batch& batch, const Member& member, PyObject* state) const {
    std::array<const Tensor*, kStateKeys.size()> found{};
    for (const size_t key : batch.keys) {
      PyObject* value = PyDict_GetItem(state, key_names()[key]);
      if (value == nullptr || !THPVariable_Check(value)) {
        return false;
      }
      found[key] = &THPVariable_Unpack(value);
      if (!is_ready(kStateKeys[key], *found[key], member, batch.device)) {
        return false;
      }
    }
    for (const size_t key : batch.keys) {
      (batch.tensors.*kStateKeys[key].list).push_back(shards_.local_part(*found[key]));
    }
    return true;
  }

  static bool is_ready(const StateKey& key, const Tensor& tensor, const Member& member,
                       at::Device device) {
    if (key.role == StateKey::Role::kCount) {
      return tensor.device() == device;
    }
    // torch loads another model's state without a word. The operator checks the scales.
    if (key.role != StateKey::Role::kScales && tensor.sizes() != member.parameter.sizes()) {
      const std::string name = c10::str("the ", key.name, " of params");
      ops::Argument("optim", name.c_str(), tensor, member.position)
          .has_shape(false, member.parameter.sizes());
    }
    return true;
  }

  py::function complete_;
  Shards shards_;
  ska::flat_hash_map<PyObject*, PyObject*> by_parameter_;
};

// Parameters are numbered as in the state dict.
std::vector<Member> checked_members(const py::list& groups, size_t expected, bool leaves_frozen) {
  std::vector<Member> members;
  members.reserve(expected);
  int64_t position = -1;
  for (const py::handle group : groups) {
    for (const py::handle object : group["params"]) {
      auto parameter = object.cast<Tensor>();
      ++position;
      Tensor gradient = parameter.grad();
      if (!gradient.defined() || (leaves_frozen && !parameter.requires_grad())) {
        continue;
      }
      ops::Argument("optim", "the gradient of params", gradient, position)
          .is_float()
          .has_dtype({parameter.scalar_type()}, "that of its parameter");
      members.push_back({group, object, std::move(parameter), std::move(gradient), position});
    }
  }
  return members;
}

class Batches {
 public:
  // Raises for a gradient that cannot be used before it changes anything. `complete_state` takes a
  // parameter and its group, and `placed_gradient` a DTensor.
  Batches(const py::list& groups, const py::dict& state, py::function complete_state,
          const py::function& placed_gradient, const Shards& shards, Precision precision,
          bool leaves_frozen) {
    std::vector<Member> members = checked_members(groups, state.size(), leaves_frozen);
    const States states(state, std::move(complete_state), shards);
    for (Member& member : members) {
      const bool is_sharded = shards.is_dtensor(member.parameter);
      const at::Device device =
          is_sharded ? shards.local_part(member.parameter).device() : member.parameter.device();
      Batch& batch = batch_for(member, device, precision, is_sharded);
      states.add_to(batch, member);
      if (is_sharded) {
        sharded_gradients_.push_back(placed_gradient(member.object).cast<Tensor>());
        batch.tensors.grads.push_back(shards.local_part(sharded_gradients_.back()));
        batch.tensors.params.push_back(shards.local_part(member.parameter));
        batch.dtensors.push_back(std::move(member.parameter));
      } else {
        batch.tensors.grads.push_back(std::move(member.gradient));
        batch.tensors.params.push_back(std::move(member.parameter));
      }
    }
    if (batches_.size() > 1) {
      check_together();
    }
  }

  // Each batch's group and device.
  [[nodiscard]] std::vector<std::pair<py::object, at::Device>> places() const {
    std::vector<std::pair<py::object, at::Device>> places;
    places.reserve(batches_.size());
    for (const Batch& batch : batches_) {
      places.emplace_back(batch.group, batch.device);
    }
    return places;
  }

  [[nodiscard]] std::vector<Tensor> sharded_gradients() const { return sharded_gradients_; }

  // The 2-norm of the other gradients, one for each device.
  [[nodiscard]] std::vector<Tensor> plain_norms() const {
    std::vector<std::vector<Tensor>> lists;
    for (const Batch& batch : batches_) {
      if (!batch.is_sharded) {
        const auto known = std::ranges::find(lists, batch.device,
                                             [](const auto& list) { return list[0].device(); });
        std::vector<Tensor>& list = known != lists.end() ? *known : lists.emplace_back();
        list.insert(list.end(), batch.tensors.grads.begin(), batch.tensors.grads.end());
      }
    }
    std::vector<Tensor> norms(lists.size());
    const py::gil_scoped_release no_gil;
    std::ranges::transform(lists, norms.begin(),
                           [](const auto& list) { return ops::total_norm(list, false); });
    return norms;
  }

  void step(size_t index, ops::AdamOptions options) const {
    const Batch& batch = batches_.at(index);
    const auto is_bfloat16 = [](const Tensor& own) { return own.scalar_type() == at::kBFloat16; };
    options.rounds_at_random = batch.storage == Storage::kStochastic &&
                               std::ranges::any_of(batch.tensors.params, is_bfloat16);
    const py::gil_scoped_release no_gil;
    ops::adam_(batch.tensors, options);
    std::ranges::for_each(batch.dtensors, ops::declare_write);
  }

 private:
  // The operator checks one batch, and only once those before it have been applied.
  void check_together() const {
    std::vector<Tensor> parameters;
    for (const Batch& batch : batches_) {
      if (&batch != &batches_.front()) {
        ops::check_adam(batch.tensors, batch.storage == Storage::kStochastic);
      }
      if (!batch.tensors.params[0].storage().device().is_meta()) {  // as a fake tensor's is too
        parameters.insert(parameters.end(), batch.tensors.params.begin(),
                          batch.tensors.params.end());
      }
    }
    ops::check_no_overlap("optim", "params", parameters);
  }

  Batch& batch_for(const Member& member, at::Device device, Precision precision, bool is_sharded) {
    const Storage storage = precision.storage_of(member.parameter.scalar_type());
    const py::handle group = member.group;
    for (auto batch = batches_.rbegin(); batch != batches_.rend() && batch->group.is(group);
         ++batch) {
      if (batch->device == device && batch->storage == storage && batch->is_sharded == is_sharded) {
        return *batch;
      }
    }
    const StateFormat format{member.parameter.scalar_type(), storage, py::bool_(group["amsgrad"]),
                             precision.has_codes};
    Batch& batch = batches_.emplace_back(
        Batch{py::reinterpret_borrow<py::object>(group), device, storage, is_sharded, {}, {}, {}});
    const size_t most = py::len(group["params"]);
    batch.tensors.params.reserve(most);
    batch.tensors.grads.reserve(most);
    for (size_t key = 0; key < kStateKeys.size(); ++key) {
      if (kStateKeys[key].dtype_in(format).has_value()) {
        batch.keys.push_back(static_cast<uint8_t>(key));
        (batch.tensors.*kStateKeys[key].list).reserve(most);
      }
    }
    return batch;
  }

  std::vector<Batch> batches_;
  std::vector<Tensor> sharded_gradients_;
};

// The keys that a parameter's state has, and their dtypes.
py::dict state_dtypes(at::ScalarType weight, bool is_amsgrad, Precision precision) {
  py::dict dtypes;
  for (const StateKey& key : kStateKeys) {
    if (const auto dtype =
            key.dtype_in({weight, precision.storage_of(weight), is_amsgrad, precision.has_codes})) {
      dtypes[interned(key.name)] = *dtype;
    }
  }
  return dtypes;
}

void bind_state_keys(py::module_& module) {
  py::enum_<StateKey::Role>(module, "StateRole")
      .value("COUNT", StateKey::Role::kCount)
      .value("MOMENT", StateKey::Role::kMoment)
      .value("WEIGHT", StateKey::Role::kWeight)
      .value("CODES", StateKey::Role::kCodes)
      .value("SCALES", StateKey::Role::kScales)
      .value("LOW_BYTE", StateKey::Role::kLowByte);
  py::class_<Precision>(module, "Precision").def(py::init<bool, bool, bool, bool, bool>());
  py::dict roles;
  for (const StateKey& key : kStateKeys) {
    roles[interned(key.name)] = key.role;
  }
  module.attr("STATE_ROLES") = roles;
  module.def("state_dtypes", &state_dtypes);
}

}  // namespace

void bind_optimizer(py::module_& module) {
  bind_state_keys(module);
  using Optional = std::optional<Tensor>;
  py::class_<Batches>(module, "Batches")
      .def(py::init([](const py::list& groups, const py::dict& state, py::function complete_state,
                       const py::function& placed_gradient, py::str shard_attribute,
                       Precision precision, bool leaves_frozen) {
        HANDLE_TH_ERRORS
        return Batches(groups, state, std::move(complete_state), placed_gradient,
                       {std::move(shard_attribute)}, precision, leaves_frozen);
        END_HANDLE_TH_ERRORS_PYBIND
      }))
      .def("places", &Batches::places)
      .def("sharded_gradients", &Batches::sharded_gradients)
      .def("plain_norms",
           [](const Batches& batches) {
             HANDLE_TH_ERRORS
             return batches.plain_norms();
             END_HANDLE_TH_ERRORS_PYBIND
           })
      .def("step", [](const Batches& batches, size_t index, double lr, Optional device_lr,
                      double beta1, double beta2, double eps, double weight_decay,
                      bool decoupled_weight_decay, bool maximize, int64_t seed, Optional grad_norm,
                      std::optional<double> max_grad_norm, bool skip_nonfinite, Optional grad_scale,
                      Optional found_inf, Optional skipped_steps) {
        HANDLE_TH_ERRORS
        batches.step(index, {lr, std::move(device_lr), beta1, beta2, eps, weight_decay,
                             decoupled_weight_decay, maximize, false, seed, std::move(grad_norm),
                             max_grad_norm, skip_nonfinite, std::move(grad_scale),
                             std::move(found_inf), std::move(skipped_steps)});
        END_HANDLE_TH_ERRORS_PYBIND
      });
}

}  // namespace onepass
