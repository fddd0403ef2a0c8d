// Gives the CPU build of PyTorch a `cuda` device whose memory is the host's and whose kernels are the CPU's.
//
// Everything above the kernels is PyTorch's own: the dispatch keys, CUDA's autocast, and autograd's thread for each
// device. Headers are few because they are what the build spends its time on.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

namespace {

using namespace c10;
using at::Generator;
using at::Tensor;

// Devices and streams

constexpr DeviceIndex kGpus = 4;
thread_local DeviceIndex current_gpu = 0;  // As in CUDA, each new thread starts on GPU 0.
bool capturing = false;                    // Whether a CUDA graph is being captured.

Device resolved(Device device) { return device.has_index() ? device : Device(kCUDA, current_gpu); }

// Every kernel has finished when its launch returns, so one stream is enough, and events have nothing to wait for.
struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kGpus; }
  Device getDevice() const override { return Device(kCUDA, current_gpu); }
  void uncheckedSetDevice(Device device) const noexcept override { current_gpu = resolved(device).index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kGpus, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, resolved(device)); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// Memory

struct GpuAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* data = alloc_cpu(bytes);
    return {data, data, &free_cpu, Device(kCUDA, current_gpu)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(kCUDA, &allocator);

// A pointer to the memory of `owner` that claims to be on `device`, and keeps `owner` alive.
DataPtr borrow(const Storage& owner, Device device) {
  return {owner.mutable_data(), new Storage(owner), [](void* held) { delete static_cast<Storage*>(held); }, device};
}

// A tensor with the memory and layout of `tensor`, on another device.
Tensor alias_on(Device device, const Tensor& tensor) {
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), borrow(tensor.storage(), device),
                  GetAllocator(device.type()), /*resizable=*/true);
  DispatchKeySet keys(device.is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  Tensor alias = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor host_alias(const Tensor& tensor) { return alias_on(kCPU, tensor); }

// Random numbers

// A Mersenne twister that claims to be on a GPU. Like CUDA's generator, it cannot be seeded during graph capture.
struct GpuGenerator final : at::CPUGeneratorImpl {
  explicit GpuGenerator(DeviceIndex index) { device_ = resolved(Device(kCUDA, index)); }
  void set_current_seed(uint64_t seed) override {
    TORCH_CHECK(!capturing, "Cannot call CUDAGeneratorImpl::set_current_seed during CUDA graph capture.");
    CPUGeneratorImpl::set_current_seed(seed);
  }
};

const Generator& default_generator(DeviceIndex index) {
  static const auto* generators = [] {
    auto* made = new std::vector<Generator>;
    for (DeviceIndex gpu = 0; gpu < kGpus; gpu++) made->push_back(at::make_generator<GpuGenerator>(gpu));
    return made;
  }();
  return generators->at(index < 0 ? current_gpu : index);
}

// While this lives, the CPU's kernels draw from a GPU's generator: the two generators have swapped their states.
struct DrawFrom {
  Generator gpu;
  explicit DrawFrom(Generator generator) : gpu(std::move(generator)) { swap(); }
  ~DrawFrom() { swap(); }
  void swap() {
    Generator cpu = at::detail::getDefaultCPUGenerator();
    Tensor state = cpu.get_state();
    cpu.set_state(gpu.get_state());
    gpu.set_state(state);
  }
};

// What ATen asks about CUDA

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kGpus; }
  DeviceIndex getCurrentDevice() const override { return current_gpu; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  const Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<GpuGenerator>(index); }
};
// `import torch` has already chosen the hooks that say "no CUDA", so ours are built in their place.
static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
const Hooks* hooks = new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();

// Kernels

// Applies `convert` to each tensor in an op's argument or result.
template <typename Convert>
void map_tensors(IValue& value, Convert convert) {
  auto if_defined = [&](const Tensor& tensor) { return tensor.defined() ? convert(tensor) : tensor; };
  if (value.isTensor()) {
    value = if_defined(value.toTensor());
  } else if (value.isTensorList()) {
    std::vector<Tensor> tensors = value.toTensorVector();
    for (Tensor& tensor : tensors) tensor = if_defined(tensor);
    value = tensors;
  } else if (value.isOptionalTensorList()) {
    List<std::optional<Tensor>> tensors;
    for (auto& tensor : value.toOptionalTensorVector()) tensors.push_back(tensor ? if_defined(*tensor) : tensor);
    value = tensors;
  }
}

// Keeps the calls that a kernel makes away from autograd, autocast and dispatch modes.
impl::ExcludeDispatchKeyGuard inside_a_kernel() {
  return {autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset | python_ks};
}

// The kernel of nearly every op. It checks devices as CUDA does, and runs the CPU's kernel on the same memory.
void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  const size_t first = stack->size() - op.schema().arguments().size();
  std::optional<Device> gpu;
  std::optional<Generator> generator;
  std::vector<std::pair<Tensor, Tensor>> aliases;  // Each GPU tensor, and its alias on the host.

  auto use = [&](Device device) {
    TORCH_CHECK(device.is_cuda() && device == gpu.value_or(device),
                "Expected all tensors to be on the same device, but found ", gpu.value_or(Device(kCUDA)), " and ",
                device, " in ", name);
    gpu = device;
  };
  for (size_t i = first; i < stack->size(); i++) {
    IValue& argument = (*stack)[i];
    // Besides scalars, CUDA takes from the CPU the indices of `x[i]`, and the lengths of `ctc_loss`.
    const bool may_be_on_cpu = argument.isOptionalTensorList() || name.find("ctc_loss") != std::string::npos;
    map_tensors(argument, [&](const Tensor& tensor) {
      if (tensor.is_cpu() && (tensor.dim() == 0 || may_be_on_cpu)) return tensor;
      use(tensor.device());
      return aliases.emplace_back(tensor, host_alias(tensor)).second;
    });
    if (argument.isDevice() && argument.toDevice().is_cuda()) {
      use(resolved(argument.toDevice()));
      argument = Device(kCPU);
    } else if (argument.isGenerator()) {
      generator = argument.toGenerator();
      TORCH_CHECK(generator->device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
      argument = IValue();
    }
  }
  const Device device = gpu.value_or(Device(kCUDA, current_gpu));

  {
    auto guard = inside_a_kernel();
    std::optional<DrawFrom> draws;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) draws.emplace(generator.value_or(default_generator(device.index())));
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }

  // The kernel may have resized an argument, as `resize_` and `out=` do.
  for (auto& [tensor, alias] : aliases) {
    if (alias.storage().nbytes() > tensor.storage().nbytes()) {
      tensor.storage().set_data_ptr_noswap(borrow(alias.storage(), device));
      tensor.storage().set_nbytes(alias.storage().nbytes());
    }
    if (alias.sizes() != tensor.sizes() || alias.strides() != tensor.strides()) {
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
    }
  }
  for (size_t i = first; i < stack->size(); i++) {
    map_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [tensor, alias] : aliases) {
        if (alias.is_same(result)) return tensor;
      }
      return alias_on(device, result);
    });
  }
}

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(sizes, &allocator, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  OptionalDeviceGuard guard(device);
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(sizes, strides, &allocator, keys, dtype_or_default(dtype));
}

// The one op whose tensors may be on any two devices.
Tensor& copy_(Tensor& to, const Tensor& from, bool) {
  auto guard = inside_a_kernel();
  if (!to.is_meta()) host_alias(to).copy_(from.is_cuda() ? host_alias(from) : from);
  return to;
}

Tensor& set_(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on another device");
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_sizes_contiguous(sizes);
  impl->set_sizes_and_strides(sizes, strides.empty() ? DimVector(impl->strides()) : DimVector(strides), offset);
  return tensor;
}

// Serves `UntypedStorage.resize_`, with which FSDP frees and restores its weights.
void resize_storage(const Tensor& tensor, int64_t bytes) {
  DeviceGuard guard(tensor.device());
  const Storage& storage = tensor.storage();
  DataPtr memory = allocator.allocate(bytes);
  std::copy_n(static_cast<const char*>(storage.data()), std::min<size_t>(bytes, storage.nbytes()),
              static_cast<char*>(memory.get()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  m.impl("empty.memory_format", &empty);
  m.impl("empty_strided", &empty_strided);
  m.impl("copy_", &copy_);
  m.impl("set_.source_Storage_storage_offset", &set_);
  // A view must share the very storage of its base. These kernels are the same on every device.
  m.impl("as_strided", &at::native::as_strided_tensorimpl);
  m.impl("view", &at::native::view);
  m.impl("_reshape_alias", &at::native::_reshape_alias);
  m.impl("unfold", &at::native::unfold);
  m.impl("view_as_real", &at::native::view_as_real);
  m.impl("view_as_complex", &at::native::view_as_complex);
  // Structured ops such as `add` have a generic kernel, which would be chosen before the fallback.
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    if (op && name.getNamespace() == "aten" && op->hasKernelForDispatchKey(DispatchKey::CPU) &&
        op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional)) {
      m.impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
    }
  }
}

}  // namespace

// For the Python half. Ops take the tensors, and C functions the rest, since no dispatch mode may see those calls.

TORCH_LIBRARY(stand_in, m) {
  m.def("host_alias(Tensor tensor) -> Tensor", torch::dispatch(DispatchKey::CUDA, &host_alias));
  m.def("resize_storage(Tensor tensor, int bytes) -> ()", torch::dispatch(DispatchKey::CUDA, &resize_storage));
  m.def("default_generator", [](int64_t index) { return default_generator(index); });
}

extern "C" {
int gpu_count() { return kGpus; }
int get_device() { return current_gpu; }
void set_device(int index) { current_gpu = index; }
int is_capturing() { return capturing; }
void set_capturing(int on) { capturing = on; }
}
