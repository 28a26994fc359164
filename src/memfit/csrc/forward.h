// Following one op of the forward pass. tape/recorder.py and runtime/forward.py are the reference.
//
// The recorder finds out what an op is, and what has to be held for it. The follower only confirms
// that nothing which the recorder went by has changed, and then does what the recorder did:
//
//     confirm_operands    the op, its constants, its operands' storages and marks, the settings
//     hold_operands       guard or copy what a replay will read, and copy what is to be overwritten
//     (the kernel)
//     confirm_results     their layouts and sizes; then mark them, and keep what the plan says
//
// Sizes and most numbers may differ from the trace's. They are noted in the call's `OwnStep`.
#pragma once

#include <c10/core/InferenceMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "saves.h"

namespace memfit {

inline bool is_current(const c10::Stream& stream) {
  return c10::impl::VirtualGuardImpl(stream.device_type()).getStream(stream.device()) == stream;
}

inline Surprise confirm_storage(Call& call, const Operand& operand, const Tensor& tensor) {
  const Value& value = call.trace->values[operand.value];
  StorageImpl* storage = storage_of(tensor);
  if (value.is_untouched && call.nbytes[value.buffer] == kNone) {
    // Two sources of the trace may be one storage now, and a write would hit both.
    if (!call.sources.emplace(storage, value.buffer).second) {
      return "two inputs or weights have become one";
    }
    call.buffers[value.buffer] = tensor.storage().getWeakStorageImpl();
    call.nbytes[value.buffer] = storage->nbytes();
  } else if (storage != call.buffers[value.buffer]._unsafe_get_target()) {
    return "an op reads another tensor";
  }
  if (value.is_marked && !is_marked(storage)) {
    return "a pointer has been taken to an activation";
  }
  return nullptr;
}

// Fills `operands`.
inline Surprise confirm_operands(Call& call, const c10::OperatorHandle& op, Values arguments,
                                 Tensors& operands) {
  const Trace& trace = *call.trace;
  if (call.steps_done == trace.steps.size() || trace.steps[call.steps_done].arguments->op != op) {
    return "another op runs";
  }
  const Step& step = trace.steps[call.steps_done];
  if (call.packs_done != step.packs_before) {
    return "autograd has saved other tensors";
  }
  if (Surprise surprise = release_all(call, step.releases)) {
    return surprise;
  }
  if (call.stops[call.steps_done]) {
    call.stops[call.steps_done] = false;
    py::gil_scoped_acquire gil;
    if (!call.ask("make_stop", call.steps_done).cast<bool>()) {
      return "a copy to or from the host can't start";
    }
  }
  if (c10::GradMode::is_enabled() != step.grad_enabled || c10::InferenceMode::is_enabled() ||
      (step.stream && !is_current(*step.stream)) || !call.settings_hold(step.settings)) {
    return "a mode, the stream or a backend flag differs";
  }
  auto match = step.arguments->match(arguments, step.varying, step.can_rerun, operands);
  if (match == Arguments::Match::Other) {
    return "an op has other arguments";
  }
  if (!step.reads_operands) {
    operands.clear();
  }

  bool has_moved = false;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Operand& operand = step.operands[i];
    const Tensor& tensor = operands[i];
    if (!operand.type.is_that_of(tensor) || tensor.requires_grad() != operand.requires_grad) {
      return "an operand has another dtype, device or requires_grad";
    }
    if (Surprise surprise = confirm_storage(call, operand, tensor)) {
      return surprise;
    }
    // A dropout mask's codec relies on its ops writing to all of it.
    if (operand.covers_storage && tensor.nbytes() != tensor.storage().nbytes()) {
      return "an op writes to only a part of its tensor";
    }
    if (!operand.place.is_that_of(tensor)) {
      has_moved = true;
      call.is_resized |= !operand.place.has_shape_of(tensor);
    }
  }
  if (has_moved) {
    for (const Tensor& tensor : operands) {
      call.own_step(call.steps_done).operands.emplace_back(tensor);
    }
  }
  if (match == Arguments::Match::OtherNumbers) {
    call.own_step(call.steps_done).arguments = std::make_shared<Arguments>(op, arguments);
  }
  return nullptr;
}

inline bool copy_for_replay(Call& call, const Operand& operand, const Tensor& tensor) {
  int copy = operand.replayed_from;
  const Storage& storage = tensor.storage();
  const auto& repeated = call.trace->repeated_copies;
  // Comparing on an accelerator would make the host wait, so Python's guard goes by the mark.
  bool asks_python = !tensor.is_cpu() && std::binary_search(repeated.begin(), repeated.end(), copy);
  if (asks_python) {
    py::gil_scoped_acquire gil;
    bool is_first = !call.held[copy];
    if (!call.ask("guard_copy", operand.value, copy, to_python(tensor), is_first).cast<bool>()) {
      return false;
    }
  }
  if (!call.held[copy]) {
    call.held[copy] = copy_of(storage);
    call.nbytes[copy] = storage.nbytes();
    return true;
  }
  const Storage& earlier = call.held[copy];
  return asks_python || (earlier.nbytes() == storage.nbytes() &&
                         std::memcmp(earlier.data(), storage.data(), storage.nbytes()) == 0);
}

// A copy is of the whole storage, which for a batch of labels may be all of the data set.
inline bool is_slice_of_much_more(const Call& call, const Operand& operand, const Tensor& tensor) {
  const Value& value = call.trace->values[operand.value];
  size_t usual = std::max<size_t>(value.nbytes, tensor.nbytes());
  return value.is_source && tensor.storage().nbytes() > std::max<size_t>(2 * usual, 1 << 14);
}

inline std::shared_ptr<Guard> new_guard(Call& call, const GuardedRead& read, const Tensor& tensor) {
  if (!read.is_native || !tensor.is_non_overlapping_and_dense()) {
    return nullptr;
  }
  if (tensor.is_cpu()) {
    py::gil_scoped_acquire gil;
    if (read.is_repeated && read.is_weight) {  // its mark spares each later read a hash
      call.ask("mark_until_the_end", to_python(tensor));
    }
    return Guard::by_hash(tensor);
  }
  return Guard::by_mark(tensor, [weak = call.weak_from_this(), value = read.value](auto& tensor) {
    py::gil_scoped_acquire gil;
    if (auto call = weak.lock()) {
      call->ask("guard_before_pointer", value, to_python(tensor));
    }
  });
}

// False if it has changed since an earlier op read it.
inline bool guard_for_replay(Call& call, const Operand& operand, const Tensor& tensor) {
  const GuardedRead& read = call.trace->guards[operand.guard];
  call.held[read.value] = tensor.storage();
  std::shared_ptr<Guard>& guard = call.guards[operand.guard];
  if (!guard && (guard = new_guard(call, read, tensor))) {
    return true;
  }
  if (guard && !guard->covers(tensor)) {
    return false;
  }
  if (guard && !guard->is_handed_over()) {
    return (tensor.is_cpu() && read.is_weight && is_marked(storage_of(tensor))) || guard->holds();
  }
  py::gil_scoped_acquire gil;
  return call.ask("guard", read.value, to_python(tensor)).cast<bool>();
}

inline Surprise hold_operands(Call& call, const Step& step, const Tensors& operands) {
  for (size_t i = 0; i < operands.size(); ++i) {
    const Operand& operand = step.operands[i];
    if (operand.is_copied()) {
      if (is_slice_of_much_more(call, operand, operands[i])) {
        return "a small input is now a slice of a large one";
      }
      KeepingMarks marks;
      marks.keep(operands[i]);
      if (!copy_for_replay(call, operand, operands[i])) {
        return "an input has changed between two reads";
      }
    } else if (operand.guard != kNone && !guard_for_replay(call, operand, operands[i])) {
      return "a weight or an input has changed between two reads";
    }
  }
  for (size_t i = 0; step.writes && i < operands.size(); ++i) {
    const Operand& operand = step.operands[i];
    if (!operand.is_written) {
      continue;
    }
    bool is_wanted = call.kept[operand.value] && call.trace->values[operand.value].is_keepable;
    if (is_wanted && !call.held[operand.value]) {
      call.held[operand.value] = copy_of(operands[i].storage());
    }
    unmark(storage_of(operands[i]));
  }
  return nullptr;
}

inline void on_value(Call& call, int index, const Tensor& tensor) {
  const Value& value = call.trace->values[index];
  if (value.is_marked) {
    mark(storage_of(tensor));
  }
  if (value.is_final && value.is_keepable && call.kept[index]) {
    call.held[index] = tensor.storage();
  }
}

// Whether no operand and no earlier result lies in the same storage.
inline bool is_fresh(size_t position, const Tensors& results, const Tensors& operands) {
  auto shares = [&](const Tensor& other) {
    return other.has_storage() && storage_of(other) == storage_of(results[position]);
  };
  return std::none_of(operands.begin(), operands.end(), shares) &&
         std::none_of(results.begin(), results.begin() + position, shares);
}

inline Surprise confirm_results(Call& call, const Tensors& operands, const Tensors& results) {
  const Step& step = call.trace->steps[call.steps_done];
  if (results.size() != step.returned) {
    return "an op returns another number of tensors";
  }
  bool is_resized = false;
  for (const Result& expected : step.results) {
    const Tensor& tensor = results[expected.position];
    bool is_refilled = call.trace->values[expected.value].buffer != expected.value;
    if (!is_ordinary(tensor) || !expected.type.is_that_of(tensor) ||
        !(is_refilled || is_fresh(expected.position, results, operands))) {
      return "an op returns another kind of tensor";
    }
    int64_t nbytes = tensor.storage().nbytes();
    if (!call.limits.empty() && nbytes > call.limits[expected.value]) {
      return "a tensor is larger than the plan has room for";
    }
    is_resized |= !expected.place.has_shape_of(tensor);
  }
  for (size_t i = 0; step.writes && i < operands.size(); ++i) {
    const Operand& operand = step.operands[i];
    int64_t nbytes = operands[i].storage().nbytes();
    if (operand.is_written && nbytes != call.nbytes_of(operand.value)) {
      return "an op has resized its operand";
    }
  }

  call.is_resized |= is_resized;
  if (step.note != kNone) {
    py::gil_scoped_acquire gil;
    py::list given;
    for (const Tensor& tensor : results) {
      given.append(to_python(tensor));
    }
    call.held[step.note] = call.ask("take_note", call.steps_done, given).cast<Tensor>().storage();
  }
  for (const Result& expected : step.results) {
    const Tensor& tensor = results[expected.position];
    if (is_resized) {
      call.own_step(call.steps_done).results.emplace_back(tensor);
    }
    call.buffers[expected.value] = tensor.storage().getWeakStorageImpl();
    call.nbytes[expected.value] = tensor.storage().nbytes();
    on_value(call, expected.value, tensor);
  }
  for (size_t i = 0; step.writes && i < operands.size(); ++i) {
    if (step.operands[i].written_to != kNone) {
      on_value(call, step.operands[i].written_to, operands[i]);
    }
  }
  ++call.steps_done;
  return nullptr;
}

// After the model has returned. The caller holds the GIL.
inline Surprise confirm_end(Call& call) {
  const Trace& trace = *call.trace;
  if (call.steps_done != trace.steps.size() || call.packs_done != trace.packs.size()) {
    return "the call ends early";
  }
  if (Surprise surprise = release_all(call, trace.last_releases)) {
    return surprise;
  }
  for (int pack : trace.unused_packs) {
    if (!call.saves[pack].handle().is_none()) {
      return "autograd holds a tensor that it dropped before";
    }
  }
  for (const Release& release : trace.surviving_saves) {
    if (!is_as_saved(call, release)) {
      return "a saved output may have been written to or rebound";
    }
  }
  for (int index : trace.passing) {
    Storage storage = call.storage_for(index);
    size_t own_holders = call.held[index] ? 2 : 1;
    if (storage && holders_of(storage) > own_holders) {
      return "another tensor outlives the call";
    }
    bool is_vouched_for = call.held[index] && trace.values[index].is_keepable;
    if (is_vouched_for && !is_marked(storage.unsafeGetStorageImpl())) {
      return "a pointer has been taken to a kept tensor";
    }
  }
  // Nobody can reach these now. A backward kernel could not write to them while they are marked.
  for (int index : trace.passing) {
    Storage storage = call.storage_for(index);
    if (storage && !trace.values[index].is_guarded) {
      unmark(storage.unsafeGetStorageImpl());
    }
  }
  return nullptr;
}

}  // namespace memfit
