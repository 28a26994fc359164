// An op with all its arguments but the tensors.
//
// The listener captures these as the op is first recorded, so they never have to be converted
// from Python. They serve to confirm the op in a later call, and to run it again in backward:
//
//     add(x, y, alpha=2)    is kept as    add(<tensor>, <tensor>, 2)
//     mul(x, 0.5)           is kept as    mul(<tensor>, <the number 0.5>)
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <bit>

#include "tensors.h"

namespace memfit {

using c10::IValue;
using Stack = std::vector<IValue>;
using Tensors = c10::SmallVector<Tensor, 6>;
using Values = c10::ArrayRef<IValue>;

// The arguments of the op that is being dispatched, or its results once it has run.
inline Values top_of(const Stack& stack, size_t count) {
  return Values(stack).slice(stack.size() - count);
}

inline bool holds_tensors(const IValue& value) {
  return value.isTensorList() || value.isOptionalTensorList();
}

// All that are defined, as `returned_tensors` finds them.
inline void gather_tensors(Values values, Tensors& found) {
  for (const IValue& value : values) {
    if (value.isTensor() && value.toTensor().defined()) {
      found.push_back(value.toTensor());
    } else if (holds_tensors(value)) {
      gather_tensors(value.toListRef(), found);
    }
  }
}

class Arguments {
 public:
  enum class Match { Same, OtherNumbers, Other };

  Arguments(const c10::OperatorHandle& op, Values values) : op(op) {
    for (const IValue& value : values) {
      arguments_.push_back(capture(value));
    }
  }

  // Adds the ordinary tensors to `operands`. `varying` has a bit for each position at which other
  // numbers will do. Without `compares_constants`, only the tensors' kinds count.
  Match match(Values values, uint64_t varying, bool compares_constants, Tensors& operands) const {
    Match found = Match::Same;
    for (size_t position = 0; position < arguments_.size(); ++position) {
      Match each = match_one(arguments_[position], values[position], compares_constants, operands);
      bool may_vary = position < 64 && (varying >> position & 1);
      if (each == Match::Other || (each == Match::OtherNumbers && !may_vary)) {
        return Match::Other;
      }
      found = std::max(found, each);
    }
    return found;
  }

  void push(Stack& stack, c10::ArrayRef<Tensor> operands) const {
    size_t next = 0;
    for (const Argument& argument : arguments_) {
      stack.push_back(filled_in(argument, operands, next));
    }
  }

  // A number, or a tuple of whole numbers.
  py::object number_at(size_t position) const {
    const IValue& value = arguments_.at(position).constant;
    if (value.isIntList()) {
      return py::tuple(py::cast(value.toIntVector()));
    }
    return value.isInt() ? py::cast(value.toInt()) : py::cast(value.toDouble());
  }

  const c10::OperatorHandle op;

 private:
  enum class Kind { Constant, Operand, WrappedNumber, SpecialTensor, TensorList, Unknown };

  struct Argument {
    Kind kind;
    IValue constant = {};
    std::vector<Argument> items = {};
    c10::TypePtr item_type = nullptr;
  };

  static Kind kind_of(const IValue& value) {
    if (value.isTensor() && value.toTensor().defined()) {
      const Tensor& tensor = value.toTensor();
      if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        return Kind::WrappedNumber;
      }
      return is_ordinary(tensor) ? Kind::Operand : Kind::SpecialTensor;
    }
    if (holds_tensors(value)) {
      return Kind::TensorList;
    }
    // Anything else, such as a storage or a process group, must not be kept alive.
    bool is_plain = value.isNone() || value.isTensor() || value.isScalar() || value.isString() ||
                    value.isDevice() || value.isGenerator() || value.isIntList() ||
                    value.isDoubleList() || value.isBoolList() ||
                    (value.isList() && are_scalars(value.toListRef()));
    return is_plain ? Kind::Constant : Kind::Unknown;
  }

  static bool are_scalars(Values values) {
    return std::all_of(values.begin(), values.end(), [](auto& each) { return each.isScalar(); });
  }

  static Argument capture(const IValue& value) {
    Argument argument{kind_of(value)};
    if (argument.kind == Kind::Constant) {
      argument.constant = value.isList() ? IValue(value.toList().copy()) : value;
    } else if (argument.kind == Kind::WrappedNumber) {
      argument.constant = number_in(value.toTensor());
    } else if (argument.kind == Kind::TensorList) {
      argument.item_type = value.toList().elementType();
      for (const IValue& item : value.toListRef()) {
        argument.items.push_back(capture(item));
      }
    }
    return argument;
  }

  // Not by `item`, which is an op.
  static IValue number_in(const Tensor& wrapped) {
    const void* data = wrapped.const_data_ptr();
    switch (wrapped.scalar_type()) {
      case c10::kDouble:
        return *static_cast<const double*>(data);
      case c10::kLong:
        return *static_cast<const int64_t*>(data);
      case c10::kBool:
        return *static_cast<const bool*>(data);
      default:
        return wrapped.item();
    }
  }

  static Match match_one(const Argument& argument, const IValue& value, bool compares_constants,
                         Tensors& operands) {
    Kind kind = kind_of(value);
    if (kind != argument.kind) {
      return Match::Other;
    }
    if (kind == Kind::Operand) {
      operands.push_back(value.toTensor());
      return Match::Same;
    }
    if (kind == Kind::TensorList) {
      Values items = value.toListRef();
      bool is_same = items.size() == argument.items.size();
      for (size_t i = 0; is_same && i < items.size(); ++i) {
        Match each = match_one(argument.items[i], items[i], compares_constants, operands);
        is_same = each == Match::Same;
      }
      return is_same ? Match::Same : Match::Other;
    }
    if (!compares_constants) {
      return Match::Same;
    }
    if (kind == Kind::WrappedNumber) {
      return compare(argument.constant, number_in(value.toTensor()));
    }
    return kind == Kind::Constant ? compare(argument.constant, value) : Match::Other;
  }

  // Down to type and sign: 1, 1.0 and true differ, and so do 0.0 and -0.0.
  static Match compare(const IValue& expected, const IValue& value) {
    if (expected.isInt() && value.isInt()) {
      return expected.toInt() == value.toInt() ? Match::Same : Match::OtherNumbers;
    }
    if (expected.isDouble() && value.isDouble()) {
      auto bits = [](const IValue& each) { return std::bit_cast<uint64_t>(each.toDouble()); };
      return bits(expected) == bits(value) ? Match::Same : Match::OtherNumbers;
    }
    if (expected.isList() && value.isList()) {
      Values ours = expected.toListRef(), theirs = value.toListRef();
      Match found = ours.size() == theirs.size() ? Match::Same : Match::Other;
      for (size_t i = 0; found != Match::Other && i < ours.size(); ++i) {
        found = std::max(found, compare(ours[i], theirs[i]));
      }
      return found;
    }
    // A replay brings its own generator, and an undefined tensor stands for None.
    auto is_none = [](const IValue& each) { return each.isNone() || each.isTensor(); };
    if (is_none(expected) || is_none(value)) {
      return is_none(expected) == is_none(value) ? Match::Same : Match::Other;
    }
    if (expected.isGenerator() || value.isGenerator()) {
      return expected.isGenerator() == value.isGenerator() ? Match::Same : Match::Other;
    }
    bool has_same_type = expected.isBool() == value.isBool() &&
                         expected.isComplexDouble() == value.isComplexDouble();
    return has_same_type && expected == value ? Match::Same : Match::Other;
  }

  static IValue filled_in(const Argument& argument, c10::ArrayRef<Tensor> operands, size_t& next) {
    switch (argument.kind) {
      case Kind::Operand:
        return operands[next++];
      case Kind::WrappedNumber:
        return at::native::wrapped_scalar_tensor(argument.constant.toScalar());
      case Kind::TensorList: {
        c10::impl::GenericList list(argument.item_type);
        for (const Argument& item : argument.items) {
          list.push_back(filled_in(item, operands, next));
        }
        return list;
      }
      default:
        return argument.constant;
    }
  }

  std::vector<Argument> arguments_;
};

}  // namespace memfit
