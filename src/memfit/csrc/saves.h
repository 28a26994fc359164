// Saved tensors: the hooks that autograd calls, and the moment at which the model lets go of one.
//
// runtime/handles.py and runtime/watch.py have the reference. The objects that autograd gets are
// the same Python ones, so that Python can take a call over at any time.
#pragma once

#include <ATen/SequenceNumber.h>

#include "call.h"

namespace memfit {

// Set once, as the module is loaded.
struct PythonSide {
  py::handle handle_type, passthrough_type, unpack;
};
inline PythonSide python_side;

// An attribute's name, looked up only once.
#define MEMFIT_NAME(name)                                           \
  ([] {                                                             \
    static py::handle interned = PyUnicode_InternFromString(#name); \
    return interned;                                                \
  }())

// As `object.__new__` does. Running `__init__` would take longer than all the rest of a pack.
inline py::object new_instance(py::handle type) {
  auto* python_type = reinterpret_cast<PyTypeObject*>(type.ptr());
  PyObject* instance = python_type->tp_alloc(python_type, 0);
  if (instance == nullptr) {
    throw py::error_already_set();
  }
  return py::reinterpret_steal<py::object>(instance);
}

inline py::object new_handle(py::handle saved, py::handle server) {
  py::object handle = new_instance(python_side.handle_type);
  py::setattr(handle, MEMFIT_NAME(saved), saved);
  py::setattr(handle, MEMFIT_NAME(server), server);
  for (py::handle name : {MEMFIT_NAME(ready), MEMFIT_NAME(settled), MEMFIT_NAME(tensor)}) {
    py::setattr(handle, name, Py_None);
  }
  for (py::handle name : {MEMFIT_NAME(if_rebound), MEMFIT_NAME(by_value)}) {
    py::setattr(handle, name, Py_False);
  }
  return handle;
}

inline py::object new_passthrough(py::handle object, const Pack& pack) {
  if (!pack.is_held_itself) {
    return python_side.passthrough_type(object, pack.is_input);
  }
  py::object passthrough = new_instance(python_side.passthrough_type);
  py::int_ version = version_of(THPVariable_Unpack(object.ptr()));
  py::setattr(passthrough, MEMFIT_NAME(tensor), object);
  py::setattr(passthrough, MEMFIT_NAME(version), version);
  py::setattr(passthrough, MEMFIT_NAME(stand_in), Py_None);
  return passthrough;
}

// None if it is not the tensor that the trace has here.
inline py::object pack(Call& call, py::handle object, py::handle server) {
  const auto& packs = call.trace->packs;
  if (call.packs_done == packs.size() || packs[call.packs_done].steps_before != call.steps_done) {
    return py::none();
  }
  const Pack& expected = packs[call.packs_done];
  if (expected.saved.is_none()) {
    py::object passthrough = new_passthrough(object, expected);
    ++call.packs_done;
    return passthrough;
  }

  const Tensor& tensor = THPVariable_Unpack(object.ptr());
  if (!is_ordinary(tensor) || !expected.type.is_that_of(tensor) ||
      storage_of(tensor) != call.buffers[expected.buffer]._unsafe_get_target()) {
    return py::none();
  }
  Saved& saved = call.saves[call.packs_done];
  if (!expected.place.is_that_of(tensor)) {
    // An op's result can stand in only for an input that is laid out as it is.
    bool is_like_result =
        tensor.storage_offset() == expected.place.offset && tensor.is_non_overlapping_and_dense();
    if (expected.is_substituted && !is_like_result) {
      return py::none();
    }
    call.is_resized |= !expected.place.has_shape_of(tensor);
    saved.own_place = Place(tensor);
  }
  py::object handle = new_handle(expected.saved, server);
  saved.handle = py::weakref(handle);
  saved.tensor = tensor;
  saved.version = version_of(tensor);
  saved.sequence = at::sequence_number::peek();
  ++call.packs_done;
  return handle;
}

// The two usual cases. Python takes the rest, and raises if a version has changed.
inline py::object unpack(py::handle packed) {
  py::handle type = py::type::handle_of(packed);
  if (type.is(python_side.handle_type)) {
    py::object settled = packed.attr(MEMFIT_NAME(settled));
    if (!settled.is_none()) {
      return settled;
    }
  } else if (type.is(python_side.passthrough_type)) {
    py::object tensor = packed.attr(MEMFIT_NAME(tensor));
    auto version = packed.attr(MEMFIT_NAME(version)).cast<int64_t>();
    bool is_intact = version_of(THPVariable_Unpack(tensor.ptr())) == version;
    if (is_intact && packed.attr(MEMFIT_NAME(stand_in)).is_none()) {
      return tensor;
    }
  }
  return python_side.unpack(packed);
}

// Whether the tensors that autograd has saved on one buffer still show what they showed then.
inline bool is_as_saved(const Call& call, const Release& release) {
  const Value& value = call.trace->values[release.value];
  const StorageImpl* storage = call.buffers[value.buffer]._unsafe_get_target();
  for (int pack : release.packs) {
    const Saved& saved = call.saves[pack];
    if (!saved.tensor.defined() || !saved.tensor.has_storage() ||
        storage_of(saved.tensor) != storage || version_of(saved.tensor) != saved.version ||
        !call.place_of_pack(pack).is_that_of(saved.tensor) ||
        !call.trace->packs[pack].type.is_that_of(saved.tensor)) {
      return false;
    }
  }
  return !value.is_marked || is_marked(storage);
}

// Lets go of the saved tensors on one buffer. False, with all as it was, if the model has not.
//
// Only letting go shows whether anyone else holds a tensor, since Python's own object for one
// counts as a holder even if nothing else refers to it.
inline bool let_go(Call& call, const Release& release, const Storage& storage) {
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  c10::SmallVector<std::pair<WeakTensor, c10::VariableVersion>, 3> before;
  for (int pack : release.packs) {
    Tensor& tensor = call.saves[pack].tensor;
    before.emplace_back(tensor.getIntrusivePtr(), tensor.unsafeGetTensorImpl()->version_counter());
    tensor.reset();
  }
  size_t own_holders = call.held[release.value] ? 2 : 1;
  if (holders_of(storage) <= own_holders) {
    return true;
  }
  for (size_t i = 0; i < before.size(); ++i) {
    int pack = release.packs[i];
    Tensor tensor(before[i].first.lock());
    if (!tensor.defined()) {  // an alias lives on, and may still count a write
      tensor = tensor_on(storage, call.trace->packs[pack].type.dtype, call.place_of_pack(pack));
      tensor.unsafeGetTensorImpl()->set_version_counter(before[i].second);
    }
    call.saves[pack].tensor = std::move(tensor);
  }
  return false;
}

// At the op before which the trace's model let go of these buffers.
inline Surprise release_all(Call& call, const std::vector<Release>& releases) {
  for (const Release& release : releases) {
    if (!is_as_saved(call, release)) {
      return "a saved tensor may have been written to or rebound";
    }
    Storage storage = call.storage_for(release.value);
    if (!let_go(call, release, storage)) {
      return "a saved tensor lives longer";
    }
    // Only now is it certain that no write will follow, so only now can it be encoded.
    bool is_coded = call.coded[release.value];
    if (release.is_held || is_coded) {
      call.held[release.value] = storage;
    }
    if (release.is_encoded || is_coded) {
      py::gil_scoped_acquire gil;
      if (call.ask("encode", release.value, to_python(storage)).cast<bool>()) {
        call.held[release.value] = Storage();
      }
    }
  }
  return nullptr;
}

}  // namespace memfit
