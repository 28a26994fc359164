// Layouts, storages and the mark, as the Python side has them in layout.py and tape/marks.py.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/COW.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/autograd/python_variable.h>

// From torch 2.14 on, a storage can call a function of ours before it hands out a writable pointer.
#if __has_include(<c10/core/StorageMaterializer.h>)
#define MEMFIT_HAS_POINTER_HOOK 1
#else
#define MEMFIT_HAS_POINTER_HOOK 0
#endif

namespace memfit {

using at::Tensor;
using c10::Storage;
using c10::StorageImpl;
using WeakStorage = c10::weak_intrusive_ptr<StorageImpl>;

// Where a tensor lies in its storage.
struct Place {
  c10::SmallVector<int64_t, 4> sizes, strides;
  int64_t offset = 0;

  Place() = default;

  explicit Place(const Tensor& tensor)
      : sizes(tensor.sizes().begin(), tensor.sizes().end()),
        strides(tensor.strides().begin(), tensor.strides().end()),
        offset(tensor.storage_offset()) {}

  // From a `Layout`.
  Place(py::handle layout, int64_t offset) : offset(offset) {
    for (py::handle size : layout.attr("size")) {
      sizes.push_back(size.cast<int64_t>());
    }
    for (py::handle stride : layout.attr("stride")) {
      strides.push_back(stride.cast<int64_t>());
    }
  }

  bool has_shape_of(const Tensor& tensor) const {
    return tensor.sizes().equals(sizes) && tensor.strides().equals(strides);
  }

  bool is_that_of(const Tensor& tensor) const {
    return tensor.storage_offset() == offset && has_shape_of(tensor);
  }

  py::tuple to_python() const { return py::make_tuple(tuple_of(sizes), tuple_of(strides), offset); }

 private:
  static py::tuple tuple_of(c10::IntArrayRef numbers) {
    py::tuple tuple(numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) {
      tuple[i] = numbers[i];
    }
    return tuple;
  }
};

// The parts of a layout that must not differ from call to call.
struct TensorType {
  c10::ScalarType dtype = c10::kByte;
  c10::Device device = c10::kCPU;

  TensorType() = default;

  explicit TensorType(py::handle layout)
      : dtype(layout.attr("dtype").cast<c10::ScalarType>()),
        device(layout.attr("device").cast<c10::Device>()) {}

  bool is_that_of(const Tensor& tensor) const {
    return tensor.scalar_type() == dtype && tensor.device() == device && !tensor.is_conj() &&
           !tensor.is_neg();
  }
};

// Whether a storage, sizes and strides say all there is to say about a tensor.
inline bool is_ordinary(const Tensor& tensor) {
  return tensor.layout() == c10::kStrided && !tensor.is_meta() && !tensor.is_nested() &&
         !tensor.is_quantized() && !tensor._is_zerotensor() && tensor.has_storage() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

inline StorageImpl* storage_of(const Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

inline int64_t version_of(const Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

// How many tensors and C++ references there are. Python's object for the storage does not count.
inline size_t holders_of(const Storage& storage) {
  bool has_python_object = storage.unsafeGetStorageImpl()->pyobj_slot()->load_pyobj() != nullptr;
  return storage.use_count() - has_python_object;
}

// It runs no op, so it neither asks for a pointer nor grows the storage.
inline Tensor tensor_on(Storage storage, c10::ScalarType dtype, const Place& place) {
  auto key = c10::computeDispatchKey(dtype, c10::kStrided, storage.device());
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      c10::IntArrayRef(place.sizes), c10::IntArrayRef(place.strides), place.offset);
  return tensor;
}

inline Storage copy_of(const Storage& storage) {
  Place all;
  all.sizes = {static_cast<int64_t>(storage.nbytes())};
  all.strides = {1};
  return tensor_on(storage, c10::kByte, all).clone().storage();
}

inline py::object to_python(const Storage& storage) {
  if (!storage) {
    return py::none();
  }
  return py::reinterpret_steal<py::object>(torch::createPyObject(storage));
}

inline py::object to_python(const Tensor& tensor) {
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(tensor));
}

inline bool is_marked(const StorageImpl* storage) {
  return c10::impl::cow::is_cow_data_ptr(storage->data_ptr());
}

// In guards.h.
inline void before_writable_pointer(StorageImpl* storage);

// False for memory that torch's allocator does not own.
inline bool mark(StorageImpl* storage) {
  // The flag outlasts the clone, and with no clone left a write copies nothing.
  if (!is_marked(storage) && !c10::impl::cow::lazy_clone_storage(*storage)) {
    return false;
  }
#if MEMFIT_HAS_POINTER_HOOK
  storage->clear_materializer();
  storage->set_materializer(&before_writable_pointer);
#endif
  return true;
}

inline void unmark(StorageImpl* storage) { storage->mutable_data_ptr(); }

}  // namespace memfit
