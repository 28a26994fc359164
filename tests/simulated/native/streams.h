// The one device, and its streams and events. A stream is an id, and an event a moment in
// `order.h`. The host never really waits, but each time that it would is counted.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <utility>

#include "order.h"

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

  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    if (!*event) *event = new Clock;
    *static_cast<Clock*>(*event) = order.now(stream.id());
  }
  void block(void* event, const Stream& stream) const override {
    if (event) order.wait(stream.id(), *static_cast<Clock*>(event));
  }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  bool queryEvent(void* event) const override {
    if (event) order.synchronize(*static_cast<Clock*>(event));
    return true;
  }
  bool queryStream(const Stream& stream) const override {
    order.synchronize(order.now(stream.id()));
    return true;
  }

  void synchronizeStream(const Stream& stream) const override { host_waits += queryStream(stream); }
  void synchronizeEvent(void* event) const override { host_waits += queryEvent(event); }
  void synchronizeDevice(const DeviceIndex) const override {
    order.synchronize_all();
    ++host_waits;
  }
};

}  // namespace sim
