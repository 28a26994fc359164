// Registers the device with torch as its PrivateUse1 backend, and lets Python read its counters.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/library.h>

#include "kernel.h"
#include "pinned.h"

namespace sim {

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::make_generator<OffsetGenerator>();
  }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::owns(data); }

  void resizePrivateUse1Bytes(const Storage& storage, size_t n) const override {
    DataPtr data = device_allocator.allocate(n);
    if (storage.data() && n) memcpy(data.get(), storage.data(), std::min(n, storage.nbytes()));
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(n);
  }
};

auto on_host() { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); }

C10_REGISTER_GUARD_IMPL(PrivateUse1, DeviceGuard);

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(on_host()); }

// For these torch would pick a generic kernel before the fallback, which no real device runs.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (auto name :
       {"copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    library.impl(name, on_host());
}

TORCH_LIBRARY(sim, library) {
  SetAllocator(SIM, &device_allocator);
  SetCPUAllocator(&routing_allocator, /*priority=*/1);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  library.def("generator", [] { return default_generator(); });
}

// Called through ctypes, since an op would show in dispatch modes.
extern "C" {
int64_t sim_waits() { return host_waits; }
int64_t sim_launches(int64_t on_side_streams) { return launches[on_side_streams]; }
int64_t sim_copied_bytes(int64_t to_the_host) { return copied_bytes[to_the_host]; }
int64_t sim_races() { return order.races; }
void sim_set_timing(int64_t timing) {
  order.synchronize_all();
  order.timing = static_cast<Timing>(timing);
}
int64_t sim_pinned_bytes() { return PinnedAllocator::pinned_bytes; }
void sim_set_pinnable(int64_t nbytes) { PinnedAllocator::pinnable = nbytes; }
int64_t sim_capacity() { return device_allocator.capacity; }
void sim_set_capacity(int64_t nbytes) { device_allocator.capacity = nbytes; }
int64_t sim_generator_was_set() {
  return std::exchange(default_generator().get<OffsetGenerator>()->was_set, false);
}
}

}  // namespace sim
