// Device memory and pinned memory: host memory with an account of its size and its users.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <vector>

#include "streams.h"

namespace sim {

constexpr size_t kCapacity = size_t(16) << 30;
constexpr size_t kGranule = 512;  // Both vendors' allocators round up to this.

// Memory that went back to one stream's pool while another stream could still be using it.
struct EarlyFree {
  Lane pool;
  size_t size;
  Moment use;
};

struct Account {
  c10::CachingAllocator::Stat bytes;
  size_t limit = kCapacity;
  std::vector<EarlyFree> early_frees;
};

inline auto& accounts = *new std::array<Account, kMaxDevices>;

inline c10::Storage host_storage(size_t size, c10::DataPtr data) {
  return {c10::Storage::use_byte_size_t(), size, std::move(data), c10::GetCPUAllocator(), true};
}

[[noreturn]] inline void out_of_memory(c10::DeviceIndex index, const std::string& wanted) {
  using c10::CachingAllocator::format_size;
  const Account& account = accounts[index];
  C10_THROW_ERROR(OutOfMemoryError,
                  c10::str(device_label(), " out of memory. Tried to allocate ", wanted, " (",
                           device_label(), " ", int(index), "; ", format_size(kCapacity),
                           " total capacity; ", format_size(account.bytes.current),
                           " already allocated; ", format_size(account.limit), " allowed)"));
}

// One allocation on a device.
class Block : public c10::intrusive_ptr_target {
 public:
  c10::Storage memory;

  Block(c10::DeviceIndex index, size_t size)
      : index_(index), pool_(current_lane(index)), size_((size + kGranule - 1) & ~(kGranule - 1)) {
    Lock lock(state_mutex);
    Account& account = accounts[index];
    if (account.bytes.current + size_ > account.limit) {
      out_of_memory(index, c10::CachingAllocator::format_size(size_));
    }
    check_reuse(account.early_frees);
    account.bytes.increase(size_);
  }

  ~Block() override {
    Lock lock(state_mutex);
    accounts[index_].bytes.decrease(size_);
    for (const Use& use : uses_) {
      bool recorded = std::ranges::count(recorded_, use.moment.lane);
      if (!recorded && !comes_after(pool_, use.moment)) {
        accounts[index_].early_frees.push_back({pool_, size_, use.moment});
      }
    }
  }

  // Note that `op` uses this memory on the current stream, and refuse a race.
  void touch(bool writes, const std::string& op) {
    Lock lock(state_mutex);
    Lane lane = current_lane(index_);
    for (const Use& use : uses_) {
      TORCH_CHECK(!(writes || use.writes) || comes_after(lane, use.moment), "Stream race: ", op,
                  writes ? " writes" : " reads", " a tensor on ", lane_name(lane), " while ",
                  lane_name(use.moment.lane), " may still be ", use.writes ? "writing" : "reading",
                  " it. Call wait_stream or wait_event first.");
    }
    auto superseded = [&](const Use& use) {
      return use.moment.lane == lane && (writes || !use.writes);
    };
    uses_.erase(std::remove_if(uses_.begin(), uses_.end(), superseded), uses_.end());
    uses_.push_back({enqueue(lane), writes});
  }

  void record_stream(c10::Stream stream) {
    Lock lock(state_mutex);
    if (!std::ranges::count(recorded_, lane_of(stream))) recorded_.push_back(lane_of(stream));
  }

  // A pointer into this block that keeps it alive. `device` is only its label.
  c10::DataPtr share(void* data, c10::Device device) {
    c10::raw::intrusive_ptr::incref(this);
    return {data, this, &release, device};
  }

  // Null for an empty storage.
  static Block* of(const c10::DataPtr& data) { return data.cast_context<Block>(&release); }

 private:
  struct Use {
    Moment moment;
    bool writes;
  };

  static void release(void* block) { c10::raw::intrusive_ptr::decref(static_cast<Block*>(block)); }

  // A caching allocator may answer with any free block of the stream's pool that is big enough.
  void check_reuse(std::vector<EarlyFree>& frees) const {
    std::erase_if(frees, [](const EarlyFree& free) { return comes_after(free.pool, free.use); });
    auto reusable = [&](const EarlyFree& free) { return free.pool == pool_ && free.size >= size_; };
    auto found = std::ranges::find_if(frees, reusable);
    if (found == frees.end()) return;
    Lane user = found->use.lane;
    std::erase_if(frees, reusable);
    TORCH_CHECK(false, "Stream race: ", lane_name(pool_), " may reuse the memory of a freed tensor",
                " that ", lane_name(user), " is still using. Call tensor.record_stream(stream)",
                " with the stream that uses it.");
  }

  c10::DeviceIndex index_;
  Lane pool_;
  size_t size_;
  c10::SmallVector<Use, 2> uses_;
  c10::SmallVector<Lane, 1> recorded_;
};

// Turn what a CPU kernel allocated into device memory, without a copy.
inline c10::DataPtr adopt(const c10::Storage& memory, c10::Device device) {
  if (memory.nbytes() == 0) return {nullptr, device};
  auto block = c10::make_intrusive<Block>(device.index(), memory.nbytes());
  block->memory = memory;
  return block->share(memory.mutable_data(), device);
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    enter_driver();
    c10::Device device = device_at(-1);
    if (size == 0) return {nullptr, device};
    auto block = c10::make_intrusive<Block>(device.index(), size);
    block->memory = host_storage(size, c10::GetCPUAllocator()->allocate(size));
    return block->share(block->memory.mutable_data(), device);
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    if (Block* block = Block::of(data)) block->record_stream(stream);
  }

  // Nothing is cached, so reserved memory is allocated memory.
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    Lock lock(state_mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = stats.active_bytes[0] = bytes(index);
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    Lock lock(state_mutex);
    return {kCapacity - bytes(index).current, kCapacity};
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    Lock lock(state_mutex);
    bytes(index).reset_peak();
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    Lock lock(state_mutex);
    bytes(index).reset_accumulated();
  }

  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}

 private:
  static c10::CachingAllocator::Stat& bytes(c10::DeviceIndex index) {
    return accounts[device_at(index).index()].bytes;
  }
};

class PinnedAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t size) override {
    enter_driver();
    size = std::max<size_t>(size, 1);
    void* data = c10::GetDefaultCPUAllocator()->raw_allocate(size);
    Lock lock(state_mutex);
    sizes_[static_cast<const char*>(data)] = size;
    return {data, data, &release, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  static bool holds(const void* data) {
    Lock lock(state_mutex);
    auto* address = static_cast<const char*>(data);
    auto after = sizes_.upper_bound(address);
    if (after == sizes_.begin()) return false;
    auto [start, size] = *std::prev(after);
    return address < start + size;
  }

 private:
  static void release(void* data) {
    Lock lock(state_mutex);
    sizes_.erase(static_cast<const char*>(data));
    c10::GetDefaultCPUAllocator()->raw_deallocate(data);
  }

  static inline auto& sizes_ = *new std::map<const char*, size_t>;
};

inline auto& device_allocator = *new DeviceAllocator;
inline auto& pinned_allocator = *new PinnedAllocator;

}  // namespace sim
