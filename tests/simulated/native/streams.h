// The one device, and its streams and events. Kernels end before they return, so a stream is only
// an id, and waiting for one is only counted.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <utility>

namespace sim {
using namespace c10;

constexpr auto SIM = DeviceType::PrivateUse1;
const Device DEVICE(SIM, 0);

inline thread_local StreamId current_stream = 0;
inline std::atomic<int64_t> last_stream{0};
inline std::atomic<int64_t> host_waits{0};

struct DeviceGuard final : impl::DeviceGuardImplInterface {
  static Stream stream(StreamId id) { return Stream(Stream::UNSAFE, DEVICE, id); }

  DeviceType type() const override { return SIM; }
  Device exchangeDevice(Device) const override { return DEVICE; }
  Device getDevice() const override { return DEVICE; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  DeviceIndex deviceCount() const noexcept override { return 1; }

  Stream getStream(Device) const override { return stream(current_stream); }
  Stream getDefaultStream(Device) const override { return stream(0); }
  Stream getNewStream(Device, int) const override { return stream(++last_stream); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return stream(++last_stream); }
  Stream exchangeStream(Stream next) const override {
    return stream(std::exchange(current_stream, next.id()));
  }

  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }

  void synchronizeStream(const Stream&) const override { ++host_waits; }
  void synchronizeEvent(void*) const override { ++host_waits; }
  void synchronizeDevice(const DeviceIndex) const override { ++host_waits; }
};

}  // namespace sim
