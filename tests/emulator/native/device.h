// The emulated device: which GPUs are visible, their memory, pinned memory, and the warning at each wait.
#pragma once
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <map>
#include <mutex>

using namespace c10;

static thread_local DeviceIndex current = 0;
static bool driver_started = false;
static bool in_bad_fork = false;  // in a child of a process that had started the driver
static bool waits_warn = false;

// Such as "0,1". As with CUDA, CUDA_VISIBLE_DEVICES counts only until the driver has started.
static const std::string& visible() {
  static std::string list;
  if (driver_started) return list;
  if (const char* chosen = getenv("CUDA_VISIBLE_DEVICES")) return list = chosen;
  list = "0";
  for (int index = 1; index < atoi(getenv("CUDA_EMULATOR_GPUS")); index++) list += "," + std::to_string(index);
  return list;
}

static int visible_count() {
  const auto& list = visible();
  return list.empty() ? 0 : 1 + std::count(list.begin(), list.end(), ',');
}

static void start() {
  visible();
  driver_started = true;
}

// The text is that of torch.cuda.set_sync_debug_mode, so that a test can count waits on a real GPU in the same way.
static void note_wait(const std::string& cause) {
  if (waits_warn) TORCH_WARN("called a synchronizing CUDA operation: ", cause);
}

static at::Generator& device_generator() {
  static auto* generator = new at::Generator(at::detail::createCPUGenerator(0));
  return *generator;
}

class PinnedRanges {
  std::mutex lock;
  std::map<const char*, size_t> sizes;  // by the address of their start

 public:
  void add(const void* start, size_t size) {
    std::lock_guard held(lock);
    sizes[(const char*)start] = size;
  }
  void remove(const void* start) {
    std::lock_guard held(lock);
    sizes.erase((const char*)start);
  }
  bool contains(const void* address) {
    std::lock_guard held(lock);
    auto range = sizes.upper_bound((const char*)address);
    if (range == sizes.begin()) return false;
    --range;
    return (const char*)address < range->first + range->second;
  }
};
static PinnedRanges& pinned = *new PinnedRanges();  // never destroyed, as tensors may outlive it

// Host memory that is labelled as the device's.
struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    return {data, data, free_cpu, Device(kCUDA, current)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

struct PinnedMemory final : Allocator {
  static void release(void* data) {
    pinned.remove(data);
    free_cpu(data);
  }
  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    pinned.add(data, size);
    return {data, data, release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
};

static DeviceMemory device_memory;
static PinnedMemory pinned_memory;

// What PyTorch asks about CUDA in general.
struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return driver_started; }
  bool isPinnedPtr(const void* data) const override { return pinned.contains(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  int getNumGPUs() const override { return visible_count(); }
  DeviceIndex deviceCount() const override { return visible_count(); }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
};

// How PyTorch switches devices and streams. There is one stream, whose work is always done.
struct Guard final : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, current); }
  void setDevice(Device device) const override {
    if (device.has_index()) current = device.index();
  }
  void uncheckedSetDevice(Device device) const noexcept override { setDevice(device); }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return visible_count(); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override { note_wait("an event"); }
  void synchronizeDevice(const DeviceIndex) const override { note_wait("the device"); }
};
