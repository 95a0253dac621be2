// The entry points that TensorRT looks for in a plugin library: its creators and its logger.
#include <atomic>
#include <cstdio>
#include <cstring>
#include <deque>
#include <new>

#include "plugin.h"

namespace specc::tensorrt {
namespace {

using namespace nvinfer1;

std::atomic<ILoggerFinder*> logger_finder;

// An attribute that is not given stays 0.
const char* read_attributes(const PluginFieldCollection* given, Attributes& attributes) {
  for (const PluginField& wanted : fields_of(attributes)) {
    for (int i = 0; given && i < given->nbFields; ++i) {
      const PluginField& field = given->fields[i];
      if (!field.name || std::strcmp(field.name, wanted.name) != 0 || !field.data) continue;
      if (field.type != wanted.type || field.length != 1) {
        return "scale, softcap and the epsilons must be float32, and the other attributes int32";
      }
      std::memcpy(const_cast<void*>(wanted.data), field.data, sizeof(int32_t));
    }
  }
  return nullptr;
}

class Creator final : public IPluginCreatorV3One {
 public:
  explicit Creator(const Operator& op) : operator_(op) {}

  // A plan's serialised fields are the node's attributes again, so both phases read alike.
  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields,
                          TensorRTPhase) noexcept override {
    Attributes attributes{};
    if (report(read_attributes(fields, attributes)) != 0) return nullptr;
    return new (std::nothrow) Plugin(operator_, attributes);
  }

  const PluginFieldCollection* getFieldNames() noexcept override {
    return example_.getFieldsToSerialize();
  }
  const char* getPluginName() const noexcept override { return operator_.name; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

 private:
  const Operator& operator_;
  Plugin example_{operator_, Attributes{}};
};

}  // namespace

int32_t report(const char* error) {
  if (!error) return 0;
  char message[256];
  std::snprintf(message, sizeof message, "specc's plugin: %s", error);
  ILoggerFinder* finder = logger_finder;
  if (ILogger* logger = finder ? finder->findLogger() : nullptr) {
    logger->log(ILogger::Severity::kERROR, message);
  } else {
    std::fprintf(stderr, "%s\n", message);
  }
  return -1;
}

SPECC_EXPORT void setLoggerFinder(ILoggerFinder* finder) { logger_finder = finder; }

SPECC_EXPORT IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static std::deque<Creator> creators;
  static const auto pointers = [] {
    std::vector<IPluginCreatorInterface*> all;
    for (const Operator& op : operators()) all.push_back(&creators.emplace_back(op));
    return all;
  }();
  count = pointers.size();
  return pointers.data();
}

}  // namespace specc::tensorrt
