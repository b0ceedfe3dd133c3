// Spares an operator the round trip to Python when dispatch.py has nothing new to say of it. See fast_path.py.
//
// An operator that Python has asked for gets this kernel in place of torch's own at the Python dispatch key.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

extern "C" {  // the shim's
void vgpu_dispatch(int work);
void vgpu_charge(int work, double amount);
void vgpu_label(int label);
int vgpu_swap_role(int role);
}

namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using c10::IValue;
using Modes = c10::impl::TorchDispatchModeTLS;

struct Cost {
  int work, label;  // their numbers in the log
};

constexpr int DISPATCH = 2;  // of shim.h's works
constexpr int ONLOOKER = 1;  // of python_calls.py's roles
constexpr size_t MOST_SIGNATURES = 1 << 16;  // a learning rate is part of one, and may never repeat
constexpr DispatchKeySet BELOW_PYTHON(DispatchKeySet::FULL_AFTER, DispatchKey::Python);
constexpr DispatchKeySet PYTHON_AND_ABOVE = DispatchKeySet(DispatchKeySet::FULL) ^ BELOW_PYTHON;

const void *our_mode;
std::mutex lock;
std::unordered_map<std::string, Cost> costs;  // by signature
thread_local bool in_the_background;
thread_local std::optional<Cost> *lesson;  // for Python to fill in, while it runs a signature that is not known

bool only_our_mode_is_on() {
  if (in_the_background || Modes::stack_len() != 1) return false;
  const auto &mode = Modes::get_stack_at(0);
  return mode->ptr(&mode->pyinterpreter()) == our_mode;
}

bool is_subclass(const IValue &value) {
  if (value.isTensor()) return value.toTensor().key_set().has(DispatchKey::Python);
  if (value.isList())
    for (const IValue &item : value.toListRef())
      if (is_subclass(item)) return true;
  return false;
}

template <typename... Fields> bool add(std::string &signature, Fields... fields) {
  (signature.append(reinterpret_cast<const char *>(&fields), sizeof fields), ...);
  return true;
}

// The size of its storage decides whether it has values.
bool add_tensor(std::string &signature, const at::Tensor &tensor) {
  if (!tensor.defined()) return add(signature, 'u');
  if (tensor.layout() != c10::kStrided || tensor.is_nested() || !tensor.has_storage()) return false;
  add(signature, 't', tensor.scalar_type(), tensor.device().type(), tensor.storage().nbytes(), tensor.dim());
  for (int64_t side = 0; side < tensor.dim(); side++) add(signature, tensor.sizes()[side], tensor.strides()[side]);
  return true;
}

// False for an argument that a signature cannot hold.
bool add_argument(std::string &signature, const IValue &value) {
  if (value.isTensor()) return add_tensor(signature, value.toTensor());
  if (value.isNone()) return add(signature, 'n');
  if (value.isInt()) return add(signature, 'i', value.toInt());
  if (value.isBool()) return add(signature, 'b', value.toBool());
  if (value.isDouble()) return add(signature, 'f', value.toDouble());
  if (value.isDevice()) return add(signature, 'd', value.toDevice().type());
  if (value.isString()) return add(signature.append(value.toStringRef()), '\0');
  if (!value.isList()) return false;
  add(signature, 'l', value.toListRef().size());
  for (const IValue &item : value.toListRef())
    if (!add_argument(signature, item)) return false;
  return true;
}

c10::ArrayRef<IValue> arguments(const c10::OperatorHandle &op, const torch::jit::Stack *stack) {
  return torch::jit::last(*stack, op.schema().arguments().size());
}

bool is_ours(const c10::OperatorHandle &op, const torch::jit::Stack *stack) {
  if (!only_our_mode_is_on()) return false;
  for (const IValue &value : arguments(op, stack))
    if (is_subclass(value)) return false;
  return true;
}

// torch has no public way to call the kernel that ours has replaced, hence -fno-access-control.
void go_to_python(const c10::OperatorHandle &op, DispatchKeySet keys, torch::jit::Stack *stack,
                  std::optional<Cost> *to_learn = nullptr) {
  struct Restore {
    std::optional<Cost> *outer;
    ~Restore() { lesson = outer; }
  } restore{std::exchange(lesson, to_learn)};
  const auto place = c10::getDispatchTableIndexForDispatchKey(DispatchKey::Python);
  c10::Dispatcher::singleton().backendFallbackKernels_[place].kernel.callBoxed(op, keys, stack);
}

void run(const c10::OperatorHandle &op, DispatchKeySet keys, torch::jit::Stack *stack) {
  vgpu_dispatch(DISPATCH);
  struct Restore {
    int role;
    ~Restore() { vgpu_swap_role(role); }
  } restore{vgpu_swap_role(ONLOOKER)};
  c10::impl::ExcludeDispatchKeyGuard unwatched(PYTHON_AND_ABOVE);
  op.redispatchBoxed(keys & BELOW_PYTHON, stack);
}

void free_operator(const c10::OperatorHandle &op, DispatchKeySet keys, torch::jit::Stack *stack) {
  const auto given = arguments(op, stack);
  // torch 1.13 detaches a number that autograd has saved, which watcher.py must make a tensor of.
  const bool of_a_number =
      !given.empty() && given[0].isTensor() && given[0].toTensor().unsafeGetTensorImpl()->is_wrapped_number();
  is_ours(op, stack) && !of_a_number ? run(op, keys, stack) : go_to_python(op, keys, stack);
}

std::optional<Cost> known_cost(const std::string &signature) {
  std::lock_guard<std::mutex> guard(lock);
  const auto found = costs.find(signature);
  return found == costs.end() ? std::nullopt : std::optional<Cost>(found->second);
}

void priced_operator(const c10::OperatorHandle &op, DispatchKeySet keys, torch::jit::Stack *stack) {
  std::string signature;
  bool signs = is_ours(op, stack) && add(signature, &op.schema());
  for (const IValue &value : arguments(op, stack)) signs = signs && add_argument(signature, value);
  if (!signs) return go_to_python(op, keys, stack);

  std::optional<Cost> cost = known_cost(signature);
  if (cost) {
    struct Unlabel {
      ~Unlabel() { vgpu_label(0); }
    } unlabel;
    vgpu_label(cost->label);
    run(op, keys, stack);
    return vgpu_charge(cost->work, 1);
  }
  go_to_python(op, keys, stack, &cost);
  std::lock_guard<std::mutex> guard(lock);
  if (costs.size() == MOST_SIGNATURES) costs.clear();
  if (cost) costs.emplace(std::move(signature), *cost);
}

}  // namespace

extern "C" {

void fast_path_begin(const void *mode) {
  std::lock_guard<std::mutex> guard(lock);
  our_mode = mode;
  costs.clear();
}

void fast_path_add(const char *name, const char *overload, int priced) {
  auto kernel = priced ? c10::KernelFunction::makeFromBoxedFunction<priced_operator>()
                       : c10::KernelFunction::makeFromBoxedFunction<free_operator>();
  auto &dispatcher = c10::Dispatcher::singleton();
  // It lasts as long as the process.
  new auto(dispatcher.registerImpl({name, overload}, DispatchKey::Python, std::move(kernel), {}, nullptr, __FILE__));
}

void fast_path_learn(int work, int label) {
  if (lesson) *lesson = Cost{work, label};
}

void fast_path_leave_thread(void) { in_the_background = true; }
}
