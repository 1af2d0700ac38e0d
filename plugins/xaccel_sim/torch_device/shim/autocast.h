// Autocast for a PrivateUse1 device. CUDA's is part of every build of torch.
#pragma once

#include "kernels.h"

// Declared in ATen/autocast_mode.h, which includes every operator and is slow to compile.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType);
TORCH_API Tensor cached_cast(ScalarType, const Tensor&, DeviceType);
}  // namespace at::autocast

namespace sim {

class AutocastKernel final : public c10::OperatorKernel {
 public:
  explicit AutocastKernel(const std::string& policy)
      : lowers_(policy == "lower"), promotes_(policy == "promote") {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
    const size_t count = op.schema().arguments().size();
    const at::ScalarType dtype = choose(torch::jit::last(*stack, count));
    for (size_t i = stack->size() - count; i < stack->size(); ++i) {
      map_tensors((*stack)[i], [&](const at::Tensor& tensor) {
        return at::autocast::cached_cast(dtype, tensor, device_type);
      });
    }
    op.callBoxed(stack);
  }

 private:
  at::ScalarType choose(c10::ArrayRef<c10::IValue> arguments) const {
    if (!lowers_ && !promotes_) return at::kFloat;
    at::ScalarType dtype = at::autocast::get_autocast_dtype(device_type);
    if (lowers_) return dtype;
    for (const c10::IValue& value : arguments) {
      each_tensor(value, [&](const at::Tensor& tensor) {
        if (on_device(tensor) && tensor.scalar_type() == at::kFloat) dtype = at::kFloat;
      });
    }
    return dtype;
  }

  bool lowers_, promotes_;
};

}  // namespace sim
