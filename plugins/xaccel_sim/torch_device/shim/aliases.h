// Shows the device tensors of one operation to a CPU kernel, and brings its results back.
// Nothing is copied: the two kinds of tensor describe the same memory under different labels.
#pragma once

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>

#include "memory.h"

namespace sim {

inline bool on_device(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == device_type;
}

class Aliases {
 public:
  explicit Aliases(const std::string& op) : op_(op) { enter_driver(); }

  // The CPU alias of a device tensor.
  at::Tensor down(const at::Tensor& tensor, bool writes) {
    if (!tensor.is_sparse()) touch(tensor.storage(), writes);
    for (Pair& pair : tensors_) {
      if (!pair.device.is_same(tensor)) continue;
      pair.written |= writes;
      return pair.host;
    }
    at::Tensor host;
    if (tensor.is_sparse()) {
      host = blank_sparse(tensor, c10::DispatchKey::SparseCPU);
      describe_sparse(host, tensor, [&](const at::Tensor& part) { return down(part, writes); });
    } else {
      host = dense_like(tensor, storage_down(tensor.storage()), c10::DispatchKey::CPU);
    }
    tensors_.push_back({tensor, host, writes});
    return host;
  }

  // The device tensor for a CPU kernel's result.
  at::Tensor up(const at::Tensor& host, c10::Device device) {
    if (!host.defined()) return host;
    for (const Pair& pair : tensors_) {
      if (pair.host.is_same(host)) return pair.device;
    }
    if (host.is_sparse()) {
      at::Tensor tensor = blank_sparse(host, sparse_key());
      describe_sparse(tensor, host, [&](const at::Tensor& part) { return up(part, device); });
      return tensor;
    }
    TORCH_CHECK_NOT_IMPLEMENTED(
        host.layout() == at::kStrided && !host.is_nested() && !host.is_quantized(), op_,
        ": the simulator has only dense and sparse COO tensors");
    return dense_like(host, storage_up(host.storage(), device), dense_key());
  }

  // A kernel may resize an argument that it writes, or give it other memory.
  void write_back(c10::Device device) {
    for (const auto& [storage, host] : storages_) {
      if (host.data() == storage.data()) continue;
      storage.set_data_ptr_noswap(adopt(host, device));
      storage.set_nbytes(host.nbytes());
      touch(storage, true);
    }
    for (const auto& [tensor, host, written] : tensors_) {
      if (!written) continue;
      if (host.is_sparse()) {
        describe_sparse(tensor, host, [&](const at::Tensor& part) { return up(part, device); });
        continue;
      }
      c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
      c10::Storage storage = storage_up(host.storage(), device);
      if (!storage.is_alias_of(tensor.storage())) impl->set_storage_keep_dtype(storage);
      if (tensor.sizes() != host.sizes() || tensor.strides() != host.strides() ||
          tensor.storage_offset() != host.storage_offset()) {
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

 private:
  struct Pair {
    at::Tensor device, host;
    bool written;
  };

  void touch(const c10::Storage& storage, bool writes) const {
    if (Block* block = Block::of(storage.data_ptr())) block->touch(writes, op_);
  }

  // Arguments that share a storage must share its alias, or torch misses their overlap.
  c10::Storage storage_down(const c10::Storage& storage) {
    for (const auto& [known, host] : storages_) {
      if (known.is_alias_of(storage)) return host;
    }
    void* data = storage.mutable_data();
    Block* block = Block::of(storage.data_ptr());
    c10::Storage host = host_storage(
        storage.nbytes(), block ? block->share(data, at::kCPU) : c10::DataPtr(data, at::kCPU));
    storages_.emplace_back(storage, host);
    return host;
  }

  c10::Storage storage_up(const c10::Storage& host, c10::Device device) {
    for (const auto& [storage, known] : storages_) {
      if (known.is_alias_of(host)) return storage;
    }
    c10::Storage storage(c10::Storage::use_byte_size_t(), host.nbytes(), adopt(host, device),
                         &device_allocator, true);
    touch(storage, true);
    storages_.emplace_back(storage, host);
    return storage;
  }

  static at::Tensor dense_like(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
    c10::DispatchKeySet keys(key);
    if (like._is_zerotensor()) keys = keys.add(c10::DispatchKey::ZeroTensor);
    auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, like.dtype());
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    impl->_set_conj(like.is_conj());
    impl->_set_neg(like.is_neg());
    return tensor;
  }

  static at::Tensor blank_sparse(const at::Tensor& like, c10::DispatchKey key) {
    return at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), like.dtype());
  }

  template <class Convert>
  static void describe_sparse(const at::Tensor& tensor, const at::Tensor& like, Convert convert) {
    auto* to = static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
    auto* from = static_cast<at::SparseTensorImpl*>(like.unsafeGetTensorImpl());
    to->raw_resize_(from->sparse_dim(), from->dense_dim(), like.sizes());
    to->set_indices_and_values_unsafe(convert(from->indices()), convert(from->values()));
    to->set_coalesced(from->coalesced());
  }

  const std::string& op_;
  c10::SmallVector<Pair, 6> tensors_;
  c10::SmallVector<std::pair<c10::Storage, c10::Storage>, 6> storages_;
};

}  // namespace sim
