// Guards for the weights and inputs that replays read again. tape/writes.py has the reference.
//
// On the host a guard hashes the bytes, which is cheap beside the op that reads them.
//
// On an accelerator a checksum would take a launch for each weight in each step. So the guard only
// marks the weight, and is told just before anyone gets a writable pointer to it. The bytes are
// still the old ones then, and Python takes their checksum. In a usual step that never happens.
#pragma once

#include <mutex>
#include <unordered_map>

#include "tensors.h"

namespace memfit {

// While this is set, pointers go to a kernel that is known only to read through them.
inline thread_local bool in_trusted_kernel = false;

// Runs an ATen kernel, and then gives back the marks that it has cleared without writing.
class KeepingMarks {
 public:
  KeepingMarks() : was_trusted_(std::exchange(in_trusted_kernel, true)) {}

  ~KeepingMarks() {
    in_trusted_kernel = was_trusted_;
    for (const Storage& storage : marked_) {
      mark(storage.unsafeGetStorageImpl());
    }
  }

  void keep(const Tensor& tensor) {
    if (is_marked(storage_of(tensor))) {
      marked_.push_back(tensor.storage());
    }
  }

 private:
  bool was_trusted_;
  c10::SmallVector<Storage, 6> marked_;
};

class Guard : public std::enable_shared_from_this<Guard> {
 public:
  // Is given the tensor as it is guarded, just before a pointer to it is handed out.
  using OnPointer = std::function<void(const Tensor&)>;

  // For a dense tensor on the host. The caller holds the GIL.
  static std::shared_ptr<Guard> by_hash(const Tensor& tensor) {
    auto guard = std::make_shared<Guard>(tensor);
    guard->hash_ = guard->current_hash();
    return guard;
  }

  // Null if the storage can't be marked.
  static std::shared_ptr<Guard> by_mark(const Tensor& tensor, OnPointer on_pointer) {
    StorageImpl* storage = storage_of(tensor);
    if (!is_marked(storage)) {
      forget_notes(storage);
    }
    auto guard = std::make_shared<Guard>(tensor);
    guard->on_pointer_ = std::move(on_pointer);
    if (!storage->resizable() || !mark(storage)) {
      return nullptr;
    }
    std::lock_guard lock(mutex());
    waiting().emplace(storage, guard.get());
    return guard;
  }

  explicit Guard(const Tensor& tensor)
      : storage_(tensor.storage()),
        dtype_(tensor.scalar_type()),
        place_(tensor),
        nbytes_(tensor.nbytes()),
        version_counter_(tensor.unsafeGetTensorImpl()->version_counter()),
        version_(version_of(tensor)) {}

  ~Guard() {
    if (hash_) {
      return;
    }
    std::lock_guard lock(mutex());
    auto [first, last] = waiting().equal_range(storage_.unsafeGetStorageImpl());
    auto own = std::find_if(first, last, [this](auto& entry) { return entry.second == this; });
    if (own != last) {
      waiting().erase(own);
    }
  }

  bool covers(const Tensor& tensor) const { return place_.is_that_of(tensor); }

  // False if the bytes may have changed. Python's guard then decides.
  bool holds() const {
    if (storage_.nbytes() < start() + nbytes_) {
      return false;
    }
    if (hash_) {
      py::gil_scoped_acquire gil;
      return current_hash() == *hash_;
    }
    if (is_handed_over_) {
      return !version_counter_.enabled() || version_counter_.current_version() == version_;
    }
    return !has_lapsed_ && is_marked(storage_.unsafeGetStorageImpl());
  }

  // Once the schedule has read it for the last time, a pointer is no longer worth a checksum.
  void retire() { is_retired_ = true; }

  bool is_handed_over() const { return is_handed_over_; }

  std::optional<uint64_t> hash() const { return hash_; }

  Tensor tensor() const {
    Tensor tensor = tensor_on(storage_, dtype_, place_);
    if (version_counter_.enabled() && !tensor.is_inference()) {
      tensor.unsafeGetTensorImpl()->set_version_counter(version_counter_);
    }
    return tensor;
  }

  // Tells each guard on this storage, and no longer waits for it.
  static void notify(StorageImpl* storage) {
    c10::SmallVector<std::shared_ptr<Guard>, 2> guards;
    {
      std::lock_guard lock(mutex());
      auto [first, last] = waiting().equal_range(storage);
      for (auto entry = first; entry != last; ++entry) {
        guards.push_back(entry->second->weak_from_this().lock());
      }
      waiting().erase(first, last);
    }
    // All lapse first, so that an error in one checksum leaves none of them trusted.
    for (auto& guard : guards) {
      if (guard) {
        guard->has_lapsed_ = true;
      }
    }
    for (auto& guard : guards) {
      if (guard && !guard->is_retired_) {
        guard->on_pointer_(guard->tensor());
        guard->is_handed_over_ = true;
      }
    }
  }

  // Set once, as the module is loaded. They are never freed, since Python may have ended by then.
  static inline py::handle hash_function, notes_name;

 private:
  size_t start() const { return place_.offset * c10::elementSize(dtype_); }

  uint64_t current_hash() const {
    if (nbytes_ == 0) {
      return 0;
    }
    const char* bytes = static_cast<const char*>(storage_.data()) + start();
    return hash_function(py::memoryview::from_memory(bytes, nbytes_)).cast<uint64_t>();
  }

  // As `marks.mark` does. Python's guards would take the new mark for the one that they knew.
  static void forget_notes(StorageImpl* storage) {
    if (PyObject* object = storage->pyobj_slot()->load_pyobj()) {
      py::gil_scoped_acquire gil;
      py::handle(object).attr("__dict__").attr("pop")(notes_name, py::none());
    }
  }

  // Never destroyed, since storages may outlive this library's statics.
  static std::mutex& mutex() {
    static auto* mutex = new std::mutex;
    return *mutex;
  }

  static std::unordered_multimap<StorageImpl*, Guard*>& waiting() {
    static auto* guards = new std::unordered_multimap<StorageImpl*, Guard*>;
    return *guards;
  }

  Storage storage_;
  c10::ScalarType dtype_;
  Place place_;
  size_t nbytes_;
  c10::VariableVersion version_counter_;
  int64_t version_;
  std::optional<uint64_t> hash_;
  OnPointer on_pointer_;
  std::atomic<bool> has_lapsed_ = false, is_handed_over_ = false, is_retired_ = false;
};

inline void before_writable_pointer([[maybe_unused]] StorageImpl* storage) {
#if MEMFIT_HAS_POINTER_HOOK
  // A storage that has grown has new memory with no mark, on which torch's own hook would fail.
  if (is_marked(storage)) {
    c10::impl::cow::materialize_cow(storage);
  }
  storage->clear_materializer();  // the checksum's kernel may ask for a pointer too
  if (!in_trusted_kernel) {
    Guard::notify(storage);
  }
#endif
}

}  // namespace memfit
