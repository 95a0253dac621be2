// The entry point that ONNX Runtime calls when a session registers this library. The session's
// config entries specc.instruction_set and specc.threads must be set first.
#include <iterator>
#include <map>
#include <mutex>

#include "ort/attention_operator.h"
#include "ort/matrix_operators.h"
#include "ort/recurrent_operators.h"
#include "ort/row_operators.h"
#include "processor.h"
#include "system.h"
#include "thread_pool.h"

namespace specc::ort {
namespace {

template <class Body>
Status* as_status(const Body& body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(kInvalidArgument, error.what());
  }
}

template <class Operator>
struct Registration : CustomOp {
  Settings settings;

  explicit Registration(const Settings& chosen) : CustomOp{}, settings(chosen) {
    version = kApiVersion;
    GetName = [](const CustomOp*) { return Operator::kName; };
    GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
    GetInputTypeCount = [](const CustomOp*) { return std::size(Operator::kInputs); };
    GetInputType = [](const CustomOp*, size_t i) { return Operator::kInputs[i].type; };
    GetInputCharacteristic = [](const CustomOp*, size_t i) {
      return Operator::kInputs[i].presence;
    };
    GetInputMemoryType = [](const CustomOp*, size_t) { return 0; };
    GetOutputTypeCount = [](const CustomOp*) { return std::size(Operator::kOutputs); };
    GetOutputType = [](const CustomOp*, size_t i) { return Operator::kOutputs[i]; };
    GetOutputCharacteristic = [](const CustomOp*, size_t) { return kRequired; };
    CreateKernelV2 = [](const CustomOp* op, const void*, const KernelInfo* info, void** kernel) {
      const Settings& settings = static_cast<const Registration*>(op)->settings;
      return as_status([&] { *kernel = new Operator(Attributes(info), settings); });
    };
    KernelComputeV2 = [](void* kernel, KernelContext* context) {
      return as_status(
          [&] { static_cast<Operator*>(kernel)->compute(Call(context, Operator::kInputs)); });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<Operator*>(kernel); };
  }
};

std::string config_entry(const SessionOptions* options, const char* key) {
  char value[64];
  size_t size = sizeof value;
  check(api.GetSessionConfigEntry(options, key, value, &size));
  return value;
}

Settings settings_of(const SessionOptions* options) {
  const std::string name = config_entry(options, "specc.instruction_set");
  const Settings settings{find_kernels(name), std::stoi(config_entry(options, "specc.threads"))};
  require(settings.kernels, "this processor does not run the instruction set ", name);
  require(settings.threads >= 1 && settings.threads <= kMaxThreads, "threads must be from 1 to ",
          kMaxThreads);
  return settings;
}

// A domain must outlive its sessions, so each choice of settings gets one that is never freed.
Domain* domain_for(const Settings& settings) {
  static std::mutex mutex;
  static std::map<std::pair<const Kernels*, int>, Domain*> domains;
  const std::lock_guard lock(mutex);
  Domain*& domain = domains[{settings.kernels, settings.threads}];
  if (!domain) {
    check(api.CreateCustomOpDomain("specc", &domain));
    check(api.CustomOpDomain_Add(domain, new Registration<CausalConvOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<DeltaRuleOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<EmbeddingOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<HeadNormsOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<LinearOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<ExpertsOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<PostNormOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<SharedAttentionOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<SelectiveScanOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<SoftcapOperator>(settings)));
    check(api.CustomOpDomain_Add(domain, new Registration<TreeAttentionOperator>(settings)));
  }
  return domain;
}

}  // namespace

SPECC_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  static std::once_flag once;
  std::call_once(once, [&] { api = Api::from_table(base->GetApi(kApiVersion)); });
  return as_status(
      [&] { check(api.AddCustomOpDomain(options, domain_for(settings_of(options)))); });
}

}  // namespace specc::ort
