// Shows the device tensors of one call to the CPU's kernel, and labels its results as the device's. Nothing is copied.
#pragma once
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/CPUAllocator.h>

#include "device.h"

using at::Tensor;

static void release_lender(void* lender) { delete (Storage*)lender; }

// The same bytes under another device's name. The lender lives as long as the result.
static Storage borrow(const Storage& lender, Device device, Allocator* allocator) {
  DataPtr data(const_cast<void*>(lender.data()), new Storage(lender), release_lender, device);
  return Storage(Storage::use_byte_size_t(), lender.nbytes(), std::move(data), allocator, /*resizable=*/true);
}

static bool is_borrowed(const Tensor& tensor) { return tensor.storage().data_ptr().get_deleter() == release_lender; }

static Tensor with_layout_of(const Tensor& original, Tensor result) {
  result.unsafeGetTensorImpl()->set_sizes_and_strides(original.sizes(), original.strides(), original.storage_offset());
  result._set_conj(original.is_conj());
  result._set_neg(original.is_neg());
  return result;
}

static Tensor relabelled(const Tensor& original, Storage storage, DispatchKey key) {
  auto result = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), original.dtype());
  return with_layout_of(original, result);
}

static Tensor view_of(const Tensor& base, const Tensor& layout) {
  auto view = at::detail::make_tensor<TensorImpl>(TensorImpl::VIEW, Storage(base.storage()), base.key_set(), layout.dtype());
  return with_layout_of(layout, view);
}

// Applies the function to a tensor, or to the tensors in a list.
template <class Function>
static IValue map_tensors(const IValue& value, Function function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(map_tensors(item, function));
  return list;
}

class HostCall {
  // Each pair has the device's object first, and then the host's.
  std::vector<std::pair<Storage, Storage>> storages;
  std::vector<std::pair<Tensor, Tensor>> tensors;

 public:
  std::optional<Device> device;
  bool mixes_devices = false;

  void note_device(Device found) {
    mixes_devices |= device && *device != found;
    device = found;
  }

  Storage to_host(const Storage& storage) {
    for (auto& [on_device, on_host] : storages)
      if (on_device.is_alias_of(storage)) return on_host;
    return storages.emplace_back(storage, borrow(storage, Device(kCPU), GetDefaultCPUAllocator())).second;
  }

  Tensor to_host(const Tensor& tensor, bool is_written) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      mixes_devices |= tensor.dim() > 0 || is_written;  // a kernel may read a single number from the host
      return tensor;
    }
    note_device(tensor.device());
    for (auto& [on_device, on_host] : tensors)
      if (on_device.is_same(tensor)) return on_host;
    return tensors.emplace_back(tensor, relabelled(tensor, to_host(tensor.storage()), DispatchKey::CPU)).second;
  }

  bool stands_for_device_tensor(const Tensor& tensor) const {
    return std::any_of(tensors.begin(), tensors.end(), [&](auto& pair) { return pair.second.is_same(tensor); });
  }

  Storage to_device(const Storage& storage) {
    for (auto& [on_device, on_host] : storages)
      if (on_host.is_alias_of(storage)) return on_device;
    return borrow(storage, *device, &device_memory);
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [on_device, on_host] : tensors)
      if (on_host.is_same(tensor)) return on_device;
    TORCH_CHECK(tensor.layout() == kStrided, "The emulator has no sparse tensors");
    for (auto& [on_device, on_host] : tensors)
      if (on_host.is_alias_of(tensor)) return view_of(on_device, tensor);
    return relabelled(tensor, to_device(tensor.storage()), DispatchKey::CUDA);
  }

  // resize_, set_ and out= may have given the host's objects other memory or other shapes.
  void take_over_changes() {
    for (auto& [on_device, on_host] : storages) {
      if (on_device.data() == on_host.data() && on_device.nbytes() == on_host.nbytes()) continue;
      DataPtr data(on_host.mutable_data(), new Storage(on_host), release_lender, on_device.device());
      on_device.set_data_ptr_noswap(std::move(data));
      on_device.set_nbytes(on_host.nbytes());
    }
    for (auto& [on_device, on_host] : tensors) {
      auto* tensor = on_device.unsafeGetTensorImpl();
      auto storage = to_device(on_host.storage());
      if (!storage.is_alias_of(on_device.storage())) tensor->set_storage_keep_dtype(storage);
      bool has_same_layout = on_device.sizes() == on_host.sizes() && on_device.strides() == on_host.strides() &&
                             on_device.storage_offset() == on_host.storage_offset();
      if (!has_same_layout) tensor->set_sizes_and_strides(on_host.sizes(), on_host.strides(), on_host.storage_offset());
    }
  }
};
