// Carries the leaves of a struct (fields.h) from forward to backward.
//
// Tensors go to save_for_backward, so that version checks and checkpointing see them. A SymInt or a
// double may change from step to step, and gets an entry of its own in saved_data: compiled
// autograd makes those inputs of its graph, but compiles anew for each value in a tuple. All else
// shares one flat tuple, since each entry costs host time that a small step notices.
#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "onepass/torch/fields.h"

namespace onepass::ops {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

class SavedWriter {
 public:
  explicit SavedWriter(size_t leaves) {
    tensors_.reserve(leaves);
    values_.reserve(2 * leaves);  // a list takes more than one
  }

  void write(Tensor tensor) {
    write(tensor.defined());
    if (tensor.defined()) {
      tensors_.push_back(std::move(tensor));
    }
  }
  void write(OptionalTensor tensor) { write(std::move(tensor).value_or(Tensor())); }
  void write(TensorList tensors) {
    write(std::ssize(tensors));
    tensors_.insert(tensors_.end(), tensors.begin(), tensors.end());
  }
  template <typename Number>
  void write(NumberList<Number> numbers) {
    write(std::ssize(numbers));
    values_.insert(values_.end(), numbers.begin(), numbers.end());
  }
  void write(SymInt number) { varying_.emplace_back(std::move(number)); }
  void write(double number) { varying_.emplace_back(number); }
  template <typename Value>
  void write(Value value) {
    values_.emplace_back(std::move(value));
  }

  void hand_to(AutogradContext* ctx) {
    ctx->save_for_backward(std::move(tensors_));
    ctx->saved_data.emplace("values", c10::ivalue::Tuple::create(std::move(values_)));
    for (size_t place = 0; place < varying_.size(); ++place) {
      ctx->saved_data.emplace(std::to_string(place), std::move(varying_[place]));
    }
  }

 private:
  variable_list tensors_;
  std::vector<c10::IValue> values_;
  c10::SmallVector<c10::IValue, 8> varying_;
};

// Reads in the order of writing. A TensorList that it gives lives only as long as it does.
class SavedReader {
 public:
  explicit SavedReader(AutogradContext* ctx)
      : ctx_(ctx),
        tensors_(ctx->get_saved_variables()),
        next_value_(ctx->saved_data.at("values").toTupleRef().elements().begin()) {}

  void read(Tensor& tensor) { read_if_present(tensor); }
  void read(OptionalTensor& tensor) { read_if_present(tensor); }
  void read(TensorList& tensors) {
    tensors = TensorList(tensors_).slice(next_tensor_, read_size());
    next_tensor_ += tensors.size();
  }
  template <typename Number>
  void read(NumberList<Number>& numbers) {
    numbers.resize(read_size());
    for (Number& number : numbers) {
      number = (next_value_++)->to<Number>();
    }
  }
  void read(SymInt& number) { number = next_varying().toSymInt(); }
  void read(double& number) { number = next_varying().toDouble(); }
  template <typename Value>
  void read(Value& value) {
    value = (next_value_++)->to<Value>();
  }

 private:
  void read_if_present(auto& tensor) {
    if ((next_value_++)->toBool()) {
      tensor = std::move(tensors_[next_tensor_++]);
    }
  }
  size_t read_size() { return (next_value_++)->toInt(); }
  const c10::IValue& next_varying() { return ctx_->saved_data.at(std::to_string(next_varying_++)); }

  AutogradContext* ctx_;
  variable_list tensors_;
  size_t next_tensor_ = 0, next_varying_ = 0;
  const c10::IValue* next_value_;
};

}  // namespace onepass::ops
