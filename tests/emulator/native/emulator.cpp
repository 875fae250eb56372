// Runs each CUDA operator with the CPU's kernel, and refuses or warns where CUDA would.
#include <ATen/Context.h>
#include <ATen/core/Reduction.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <pthread.h>
#include <torch/library.h>

#include <set>

#include "host_call.h"

// These lists are written by hand, from PyTorch's source, and are not complete.
using Names = std::set<std::string>;
static const Names WAITING = {
    "aten::_local_scalar_dense", "aten::_unique",    "aten::_unique2",      "aten::bincount",
    "aten::equal",               "aten::histc",      "aten::masked_select", "aten::nonzero",
    "aten::repeat_interleave",   "aten::unique_dim", "aten::unique_consecutive"};
static const Names NOT_DETERMINISTIC = {
    "aten::_adaptive_avg_pool2d_backward", "aten::_ctc_loss_backward",       "aten::adaptive_max_pool2d_backward",
    "aten::avg_pool3d_backward",           "aten::grid_sampler_2d_backward", "aten::nll_loss2d_forward",
    "aten::upsample_bicubic2d_backward"};
static const Names INDEXING = {"aten::index", "aten::_index_put_impl_"};

// A copy between host and device waits, unless it is non-blocking and the host's memory is pinned.
static void check_copy(const Tensor& to, const Tensor& from, bool non_blocking) {
  const auto& other = to.is_cuda() ? from : to;
  if (!other.is_cpu() || to.numel() == 0 || is_borrowed(other)) return;  // Gloo's results are borrowed
  if (!non_blocking) note_wait("a blocking copy");
  else if (!pinned.contains(other.storage().data())) note_wait("a copy of memory that is not pinned");
}

static void check_determinism(const std::string& name, const IValue* arguments) {
  bool is_unreduced_loss = name == "aten::nll_loss2d_forward" && arguments[3].toInt() == at::Reduction::None;
  if (NOT_DETERMINISTIC.count(name) && !is_unreduced_loss) at::globalContext().alertNotDeterministic(name.substr(6));
}

static void move_to_host(IValue& value, HostCall& call, bool is_written, bool is_index) {
  if (value.isDevice() && value.toDevice().is_cuda()) {
    call.note_device(value.toDevice().has_index() ? value.toDevice() : Device(kCUDA, current));
    TORCH_CHECK(call.device->index() < visible_count(), "CUDA error: invalid device ordinal (emulated)");
    value = Device(kCPU);
  } else if (value.isStorage() && value.toStorage().device().is_cuda()) {
    value = call.to_host(value.toStorage());
  } else {
    TORCH_CHECK(!value.isGenerator(), "Expected a 'cuda' device type for generator but found 'cpu' (emulated)");
    value = map_tensors(value, [&](const Tensor& tensor) {
      if (!is_index || !tensor.defined()) return call.to_host(tensor, is_written);
      if (tensor.is_cpu() || tensor.scalar_type() == kBool) note_wait("an index that is a mask, or on the host");
      return tensor.is_cpu() ? tensor : call.to_host(tensor, is_written);
    });
  }
}

// While this lives, the CPU's kernels draw from the device's generator.
class DrawingOnDevice {
  static inline std::recursive_mutex lock;
  std::lock_guard<std::recursive_mutex> held{lock};

  static void swap_states() {
    auto of_cpu = at::detail::getDefaultCPUGenerator();
    auto state = of_cpu.get_state();
    of_cpu.set_state(device_generator().get_state());
    device_generator().set_state(state);
  }

 public:
  DrawingOnDevice() { swap_states(); }
  ~DrawingOnDevice() { swap_states(); }
};

static void call_cpu_kernel(const OperatorHandle& op, torch::jit::Stack* stack) {
  impl::ExcludeDispatchKeyGuard below_autograd(autograd_dispatch_keyset_with_ADInplaceOrView | autocast_dispatch_keyset);
  std::optional<DrawingOnDevice> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
  op.callBoxed(stack);
}

static void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  TORCH_CHECK(!in_bad_fork, "Cannot re-initialize CUDA in forked subprocess (emulated)");
  start();
  const auto& schema = op.schema();
  const auto& name = schema.name();
  size_t count = schema.arguments().size();
  if (name == "aten::record_stream") return torch::jit::drop(*stack, count);

  IValue* arguments = stack->data() + stack->size() - count;
  bool is_copy = name == "aten::copy_";
  if (is_copy) check_copy(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2].toBool());
  if (WAITING.count(name)) note_wait(name);
  check_determinism(name, arguments);

  HostCall call;
  for (size_t place = 0; place < count; place++) {
    auto* alias = schema.arguments()[place].alias_info();
    move_to_host(arguments[place], call, alias && alias->isWrite(), place == 1 && INDEXING.count(name));
  }
  TORCH_CHECK(is_copy || !call.mixes_devices,
              "Expected all tensors to be on the same device, but found at least two devices in ", name, " (emulated)");
  call_cpu_kernel(op, stack);
  call.take_over_changes();

  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result)
    *result = map_tensors(*result, [&](const Tensor& tensor) {
      return is_copy && !call.stands_for_device_tensor(tensor) ? tensor : call.to_device(tensor);
    });
}

static Tensor as_tensor(TensorImpl* tensor) {
  return Tensor(intrusive_ptr<TensorImpl, UndefinedTensorImpl>::unsafe_reclaim_from_nonowning(tensor));
}

static torch::Library* new_library(const std::string& space) {  // which stays for as long as the process
  return new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
}

// What startup/emulated_cuda.py calls.
extern "C" {

void install() {
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks();
  impl::device_guard_impl_registry[size_t(kCUDA)].store(new Guard());
  SetAllocator(kCUDA, &device_memory);
  pthread_atfork(nullptr, nullptr, [] { in_bad_fork = driver_started; });
  new_library("_")->fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

// For an operator that has a kernel for CUDA already, which the fallback would leave in place.
void run_operator_on_host(const char* name) {
  struct Silent final : WarningHandler {
    void process(const Warning&) override {}
  } silent;
  WarningUtils::WarningHandlerGuard without_warning_of_override(&silent);
  std::string full(name);
  new_library(full.substr(0, full.find(':')))->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

void start_driver() { start(); }
int is_bad_fork() { return in_bad_fork; }
const char* visible_gpus() { return visible().c_str(); }
int device_count() { return visible_count(); }
int current_device() { return current; }
void set_device(int index) { current = index; }
void warn_of_waits(int warns) { waits_warn = warns; }
int warns_of_waits() { return waits_warn; }
void pin(const void* start, size_t size) { pinned.add(start, size); }
void unpin(const void* start) { pinned.remove(start); }
void set_generator_state(TensorImpl* state) { device_generator().set_state(as_tensor(state)); }
void read_generator_state(TensorImpl* state) { as_tensor(state).copy_(device_generator().get_state()); }

void resize_storage(StorageImpl* storage, size_t size) {
  void* data = size ? alloc_cpu(size) : nullptr;
  if (data && storage->data()) memcpy(data, storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(DataPtr(data, data, free_cpu, storage->device()));
  storage->set_nbytes(size);
}
}
