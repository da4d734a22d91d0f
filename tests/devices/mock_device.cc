// A PyTorch device over the host's memory, with no float64. Its operators copy to the CPU and back.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

using namespace at;
using std::optional;
constexpr auto kMock = DeviceType::PrivateUse1;
const DispatchKeySet kKeys(DispatchKey::PrivateUse1);

struct HostAllocator : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    return {memory, memory, &c10::free_cpu, Device(kMock, 0)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} allocator;

struct Guard : c10::impl::NoOpDeviceGuardImpl<kMock> {
  Device getDevice() const override { return Device(kMock, 0); }
  Device exchangeDevice(Device) const override { return getDevice(); }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, getDevice()); }
  Stream exchangeStream(Stream) const noexcept override { return getStream(getDevice()); }
};

struct Hooks : PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

ScalarType allowed(optional<ScalarType> dtype) {
  TORCH_CHECK_TYPE(dtype != kDouble, "the mock device has no float64");
  return c10::dtype_or_default(dtype);
}

Tensor make_empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device>,
                  optional<bool>, optional<MemoryFormat> format) {
  return at::detail::empty_generic(size, &allocator, kKeys, allowed(dtype), format);
}

Tensor make_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype,
                    optional<Layout>, optional<Device>, optional<bool>) {
  return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, allowed(dtype));
}

// The same memory, as a CPU tensor.
Tensor on_host(const Tensor& x) {
  if (x.is_cpu()) return x;
  return from_blob(x.data_ptr(), x.sizes(), x.strides(), [x](void*) {}, x.options().device(kCPU));
}

const Tensor& resize(const Tensor& x, IntArrayRef size, optional<MemoryFormat>) {
  if (x.sizes() == size) return x;
  auto bytes = at::detail::computeStorageNbytesContiguous(size, x.itemsize(), x.storage_offset());
  if (bytes > x.storage().nbytes()) {
    x.storage().set_data_ptr_noswap(allocator.allocate(bytes));
    x.storage().set_nbytes(bytes);
  }
  x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  return x;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor resize_and_copy(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.resize_(from.sizes()), false);
}

Tensor& set_view(Tensor& x, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  x.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  x.unsafeGetTensorImpl()->set_storage_offset(offset);
  if (stride.empty()) x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  else x.unsafeGetTensorImpl()->set_sizes_and_strides(size, stride);
  return x;
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(mock_device, m) {
  c10::SetAllocator(kMock, &allocator);
  RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("on_host(Tensor x) -> Tensor");
}

TORCH_LIBRARY_IMPL(mock_device, PrivateUse1, m) { m.impl("on_host", on_host); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", make_empty);
  m.impl("empty_strided", make_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", resize_and_copy);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  m.impl("set_.source_Storage_storage_offset", set_view);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>());
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

}  // namespace
