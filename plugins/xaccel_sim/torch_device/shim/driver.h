// The interfaces through which torch reaches a device's driver.
#pragma once

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "generator.h"
#include "memory.h"

namespace sim {

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Index = c10::DeviceIndex;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return device_type; }
  Index deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {device_type, current_index}; }
  void setDevice(Device device) const override { current_index = index_of(device); }

  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }

  Device exchangeDevice(Device device) const override {
    return {device_type, std::exchange(current_index, index_of(device))};
  }

  Stream getStream(Device device) const override {
    return stream(device, current_stream_ids[index_of(device)]);
  }

  Stream getDefaultStream(Device device) const override { return stream(device, 0); }

  Stream getNewStream(Device device, int) const override {
    static std::atomic<unsigned> made = 0;
    return stream(device, 1 + made++ % kPoolSize);
  }

  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }

  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_stream_ids[next.device_index()], next.id()));
  }

  void record(void** handle, const Stream& on, Index, c10::EventFlag) const override {
    if (!*handle) *handle = new Event;
    Lock lock(state_mutex);
    event(*handle) = {stream_clocks[lane_of(on)], std::chrono::steady_clock::now()};
  }

  void block(void* handle, const Stream& waiter) const override {
    Lock lock(state_mutex);
    if (handle) stream_clocks[lane_of(waiter)].merge(event(handle).clock);
  }

  void destroyEvent(void* handle, Index) const noexcept override {
    delete static_cast<Event*>(handle);
  }

  double elapsedTime(void* start, void* end, Index) const override {
    return std::chrono::duration<double, std::milli>(event(end).time - event(start).time).count();
  }

  bool queryEvent(void* handle) const override {
    if (handle) observe(event(handle).clock);
    return true;
  }

  bool queryStream(const Stream& queried) const override {
    observe(stream_clocks[lane_of(queried)]);
    return true;
  }

  void synchronizeEvent(void* handle) const override {
    if (handle) block_host_on(event(handle).clock);
  }

  void synchronizeStream(const Stream& awaited) const override {
    block_host_on(stream_clocks[lane_of(awaited)]);
  }

  void synchronizeDevice(Index index) const override {
    Lane first = device_at(index).index() * kLanesPerDevice;
    for (int id = 1; id < kLanesPerDevice; ++id) observe(stream_clocks[first + id]);
    block_host_on(stream_clocks[first]);
  }

  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& user) const override {
    device_allocator.recordStream(data, user);
  }

 private:
  static Index index_of(Device device) { return device_at(device.index()).index(); }
  static Event& event(void* handle) { return *static_cast<Event*>(handle); }

  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, device_at(device.index()), id);
  }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return in_use; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_index; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }

  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return at::make_generator<Generator>(index);
  }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return device_count > 0; }
  int getNumGPUs() const override { return device_count; }
  c10::DeviceIndex current_device() const override { return current_index; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};

inline void register_driver() {
  watch_forks();
  c10::impl::registerDeviceGuard(device_type, new Guard);
  c10::SetAllocator(device_type, &device_allocator);
  if (device_type == c10::DeviceType::PrivateUse1) {
    at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
    return;
  }
  // `import torch` has already made its "no CUDA" hooks and keeps their address for good,
  // so ours are built in their place.
  static_assert(sizeof(CudaHooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CudaHooks;
}

}  // namespace sim
