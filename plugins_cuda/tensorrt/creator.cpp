// The entry points that TensorRT looks for in a plugin library: its creators and its logger.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <new>

#include "plugin.h"

namespace specc::tensorrt {
namespace {

using namespace nvinfer1;

std::atomic<ILoggerFinder*> logger_finder;

template <class T>
bool read(const PluginFieldCollection& given, const PluginField& wanted, T& value) {
  const PluginField* end = given.fields + given.nbFields;
  const PluginField* found = std::find_if(given.fields, end, [&](const PluginField& field) {
    return field.name && std::strcmp(field.name, wanted.name) == 0;
  });
  if (found == end || found->type != wanted.type || found->length != 1 || !found->data)
    return false;
  std::memcpy(&value, found->data, sizeof value);
  return true;
}

const char* read_attributes(const PluginFieldCollection* given, Attributes& attributes) {
  const auto [heads, kv_heads, head_size, scale, window] = attributes.fields();
  if (!given || !read(*given, heads, attributes.heads) ||
      !read(*given, kv_heads, attributes.kv_heads) ||
      !read(*given, head_size, attributes.head_size) || !read(*given, scale, attributes.scale) ||
      !read(*given, window, attributes.window)) {
    return "it needs the int32 attributes heads, kv_heads, head_size and window, and a float32 "
           "scale";
  }
  TreeAttention smallest{};
  smallest.heads = attributes.heads;
  smallest.kv_heads = attributes.kv_heads;
  smallest.head_size = attributes.head_size;
  smallest.window = attributes.window;
  smallest.pages = smallest.mask_words = smallest.sequences = smallest.table_width = 1;
  return specc_check_attention(&smallest);
}

class Creator final : public IPluginCreatorV3One {
 public:
  // A plan's serialised fields are the node's attributes again, so both phases read alike.
  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields,
                          TensorRTPhase) noexcept override {
    Attributes attributes;
    if (report(read_attributes(fields, attributes)) != 0) return nullptr;
    return new (std::nothrow) Plugin(attributes);
  }

  const PluginFieldCollection* getFieldNames() noexcept override {
    return example_.getFieldsToSerialize();
  }
  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

 private:
  Plugin example_{Attributes{}};
};

}  // namespace

int32_t report(const char* error) {
  if (!error) return 0;
  char message[256];
  std::snprintf(message, sizeof message, "specc's %s: %s", kName, error);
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
  static Creator creator;
  static IPluginCreatorInterface* const creators[] = {&creator};
  count = 1;
  return creators;
}

}  // namespace specc::tensorrt
