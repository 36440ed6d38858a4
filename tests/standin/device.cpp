// Fills the CUDA dispatch key, which a CPU build of torch leaves empty: an allocator, a device guard, the hooks, and
// one kernel for all operators. That kernel checks devices as CUDA does, and runs the CPU's on the same bytes.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <set>

using at::Tensor;
using namespace c10;
using Names = std::set<std::string>;

static const Device GPU(kCUDA, 0);

// Counting

enum Kind { LAUNCH, WAIT, FAULT };  // as in device.py
static void (*tell)(const char* name, int kind) = nullptr;

extern "C" void listen_with(void (*listener)(const char*, int)) { tell = listener; }

// The device

struct Memory : Allocator {
  DataPtr allocate(size_t size) override {
    void* data = alloc_cpu(size);
    if (data) memset(data, 0xFF, size);  // NaN in every floating-point type, so reading it too early shows
    return {data, data, free_cpu, GPU};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} memory;

extern "C" void resize(StorageImpl* storage, size_t size) {
  DataPtr data = memory.allocate(size);
  if (size && storage->nbytes()) memcpy(data.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
}

// One device with one stream, on which all work is done at once.
struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  Device exchangeDevice(Device) const override { return GPU; }
  Device getDevice() const override { return GPU; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, GPU); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

// One operator's call

static Tensor tensor_over(Storage storage, DispatchKey key, const Tensor& like) {
  auto tensor = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return tensor;
}

static Storage same_bytes_on(Device device, const Storage& storage) {
  DataPtr data(storage.mutable_data(), new Storage(storage), [](void* kept) { delete (Storage*)kept; }, device);
  Allocator* allocator = device.is_cpu() ? GetCPUAllocator() : &memory;
  return Storage(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), allocator, true);
}

template <typename Change>
static void change_tensors(IValue& value, Change change) {
  if (value.isTensor()) {
    value = change(value.toTensor());
  } else if (value.isTensorList()) {
    List<Tensor> changed;
    for (const Tensor& tensor : value.toTensorVector()) changed.push_back(change(tensor));
    value = changed;
  } else if (value.isOptionalTensorList()) {
    List<std::optional<Tensor>> changed;
    for (auto& one : value.toOptionalTensorVector()) changed.push_back(one ? std::optional(change(*one)) : one);
    value = changed;
  }
}

struct Call {
  struct Twin {
    Tensor on_device, on_host;
    bool is_written;
  };
  std::string name;
  bool waits = false, is_view = false;
  std::vector<Twin> twins;
  std::map<StorageImpl*, Storage> host_storages, device_storages;

  Tensor to_host(const Tensor& tensor, const Argument& argument) {
    if (!tensor.defined()) return tensor;
    const bool is_written = argument.alias_info() && argument.alias_info()->isWrite();
    const bool is_index = (name == "index" || name == "_index_put_impl_") && argument.name() == "indices";
    waits |= is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool);
    if (!tensor.is_cuda()) {
      const bool takes_scalars = !name.starts_with("_fused_adam") && name != "cat" && name != "index_select";
      TORCH_CHECK(name == "copy_" || is_index || (tensor.dim() == 0 && !is_written && takes_scalars),
                  "Expected all tensors to be on the same device, but ", name, " got ", argument.name(), " on ",
                  tensor.device());
      return tensor;
    }
    TORCH_CHECK(!is_index || twins.size(), "indices should be on the CPU, or on the device of the indexed tensor");
    TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "illegal memory access: ", name, " got a freed ",
                argument.name());
    for (auto& twin : twins)
      if (twin.on_device.is_same(tensor)) return twin.on_host;
    Storage& storage = host_storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) {
      storage = same_bytes_on(kCPU, tensor.storage());
      device_storages[storage.unsafeGetStorageImpl()] = tensor.storage();
    }
    twins.push_back({tensor, tensor_over(storage, DispatchKey::CPU, tensor), is_written});
    return twins.back().on_host;
  }

  void count() const {
    static const Names allocations{"empty", "empty_strided", "resize_"};
    if (!tell || is_view || allocations.count(name)) return;
    const bool is_outer = name == "bmm" && twins[0].on_device.size(2) == 1;
    tell(is_outer ? "bmm with an inner size of 1, which needs Triton" : name.c_str(), is_outer ? FAULT : waits);
  }

  // The CPU's kernel may have resized an `out` argument.
  void follow_resizes() {
    for (auto& [gpu, cpu, is_written] : twins) {
      if (is_written && cpu.storage().data() != gpu.storage().data()) {
        gpu.storage().set_data_ptr_noswap(memory.clone(cpu.storage().data(), cpu.storage().nbytes()));
        gpu.storage().set_nbytes(cpu.storage().nbytes());
      }
      if (is_written && (gpu.sizes() != cpu.sizes() || gpu.strides() != cpu.strides()))
        gpu.unsafeGetTensorImpl()->set_sizes_and_strides(cpu.sizes(), cpu.strides(), cpu.storage_offset());
    }
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& twin : twins)
      if (twin.on_host.is_same(tensor)) return twin.on_device;
    if (name == "copy_") return tensor;
    if (name.starts_with("empty")) {
      Storage spoilt(Storage::use_byte_size_t(), tensor.storage().nbytes(), &memory, true);
      return tensor_over(spoilt, DispatchKey::CUDA, tensor);
    }
    Storage& storage = device_storages[tensor.storage().unsafeGetStorageImpl()];
    if (!storage) storage = same_bytes_on(GPU, tensor.storage());
    return tensor_over(storage, DispatchKey::CUDA, tensor);
  }
};

static void on_the_cpu(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

static void on_the_sparse_cpu(const OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(DispatchKeySet(DispatchKey::SparseCPU), stack);
}

static void on_the_device(const OperatorHandle& op, Stack* stack) {
  static const Names waiting{"_local_scalar_dense", "nonzero",  "bincount",           "equal",
                             "masked_select",       "_unique2", "unique_consecutive", "repeat_interleave"};
  const auto& arguments = op.schema().arguments();
  IValue* given = stack->data() + stack->size() - arguments.size();
  Call call{op.schema().name().substr(strlen("aten::"))};
  call.waits = waiting.count(call.name);
  if (call.name == "copy_") {
    const bool is_blocking = !given[2].toBool();
    call.waits = is_blocking && given[0].toTensor().is_cpu() != given[1].toTensor().is_cpu();
  }
  for (size_t i = 0; i < arguments.size(); i++) {
    TORCH_CHECK(!given[i].isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu'");
    call.is_view |= arguments[i].alias_info() && !arguments[i].alias_info()->isWrite();
    if (given[i].isDevice()) given[i] = Device(kCPU);
    change_tensors(given[i], [&](const Tensor& tensor) { return call.to_host(tensor, arguments[i]); });
  }
  call.count();
  on_the_cpu(op, stack);
  call.follow_resizes();
  for (size_t i = stack->size() - op.schema().returns().size(); i < stack->size(); i++)
    change_tensors((*stack)[i], [&](const Tensor& tensor) { return call.to_device(tensor); });
}

// Which operators it serves

TORCH_LIBRARY_IMPL(_, SparseCUDA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&on_the_sparse_cpu>());
}

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  SetAllocator(kCUDA, &memory);
  // These are one launch on a GPU, though torch has them as a composition of others.
  const Names composed{"copy_",         "convolution",   "convolution_backward",   "_foreach_norm",
                       "_foreach_add_", "_foreach_mul_", "linalg_solve_triangular"};
  const Names only_metadata{"as_strided", "view", "_reshape_alias", "unfold", "set_"};
  for (const auto& full : Dispatcher::singleton().getAllOpNames()) {
    if (!full.name.starts_with("aten::")) continue;
    const auto op = Dispatcher::singleton().findOp(full);
    const std::string name = full.name.substr(strlen("aten::"));
    const bool is_in_kernels_py = name == "_grouped_mm", is_for_cpu_alone = name.find("for_cpu") != name.npos;
    if (is_in_kernels_py || is_for_cpu_alone || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    if (!op->hasKernelForDispatchKey(DispatchKey::CPU) && !composed.count(name)) continue;
    const std::string overload = name + (full.overload_name.empty() ? "" : "." + full.overload_name);
    library.impl(overload.c_str(), only_metadata.count(name)
                                       ? torch::CppFunction::makeFromBoxedFunction<&on_the_cpu>()
                                       : torch::CppFunction::makeFromBoxedFunction<&on_the_device>());
  }
}
