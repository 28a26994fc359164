// CPU tensors on the bytes of one kernel's device tensors, and the way back for its results.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "allocator.h"

namespace sim {

class Aliases {
 public:
  std::vector<std::pair<at::Tensor, at::Tensor>> tensors;  // on the device, and on the host
  std::vector<std::pair<Storage, Storage>> storages;       // the same
  bool has_host_input = false;  // other than scalars and empty ones, which CUDA accepts too

  Storage to_host(const Storage& storage) {
    for (auto& [device, host] : storages)
      if (device.is_alias_of(storage)) return host;
    Storage alias({}, storage.nbytes(), DataPtr(storage.mutable_data(), kCPU), &routing_allocator,
                  /*resizable=*/true);
    return storages.emplace_back(storage, alias).second;
  }

  at::Tensor to_host(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (tensor.device().type() != SIM) {
      has_host_input |= tensor.dim() > 0 && tensor.numel() > 0;
      return tensor;
    }
    for (auto& [device, host] : tensors)
      if (device.is_same(tensor)) return host;
    auto alias = laid_out_as(tensor, to_host(tensor.storage()), DispatchKey::CPU);
    return tensors.emplace_back(tensor, alias).second;
  }

  Storage to_device(const Storage& storage) {
    for (auto& [device, host] : storages)
      if (host.is_alias_of(storage)) return device;
    Storage moved({}, storage.nbytes(), take_bytes(storage), &device_allocator, /*resizable=*/true);
    return storages.emplace_back(moved, storage).first;
  }

  at::Tensor to_device(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [device, host] : tensors)
      if (host.is_same(tensor)) return device;
    // A view is an inference tensor if its base is one, whatever the mode.
    std::optional<InferenceMode> mode_of_base;
    for (auto& [device, host] : tensors)
      if (!mode_of_base && host.is_alias_of(tensor)) mode_of_base.emplace(device.is_inference());
    return laid_out_as(tensor, to_device(tensor.storage()), DispatchKey::PrivateUse1);
  }

  // Repeats on the device's tensors what `resize_` or `set_` has done to their aliases.
  void write_back() {
    for (auto& [device, host] : storages) {
      if (host.data() == device.data()) continue;
      device.set_data_ptr_noswap(take_bytes(host));
      device.set_nbytes(host.nbytes());
    }
    for (auto& [device, host] : tensors) {
      auto* impl = device.unsafeGetTensorImpl();
      if (Storage storage = to_device(host.storage()); !storage.is_alias_of(device.storage()))
        impl->set_storage_keep_dtype(storage);
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

 private:
  static at::Tensor laid_out_as(const at::Tensor& model, Storage storage, DispatchKey key) {
    auto made =
        at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), model.dtype());
    made.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
    made._set_conj(model.is_conj());
    made._set_neg(model.is_neg());
    return made;
  }

  // Bytes that a kernel got from the device change owner. Any others are copied there.
  static DataPtr take_bytes(const Storage& host) {
    if (host.data_ptr().get_deleter() != &CachingAllocator::release) {
      DataPtr copy = device_allocator.allocate(host.nbytes());
      if (host.nbytes()) memcpy(copy.get(), host.data(), host.nbytes());
      return copy;
    }
    DataPtr data = host.set_data_ptr(DataPtr(host.mutable_data(), kCPU));
    data.unsafe_set_device(DEVICE);
    return data;
  }
};

}  // namespace sim
