/* What ONNX Runtime loads: a factory, which makes one provider for each session. */
#include "provider.h"

#include <stdarg.h>
#include <strings.h>

const OrtApi *ort;

OrtStatus *fail(OrtErrorCode code, const char *format, ...) {
  char message[4096] = "Tilewright: ";
  size_t used = strlen(message);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
  return ort->CreateStatus(code, message);
}

OrtStatus *no_memory(void) { return fail(ORT_FAIL, "there is not enough memory"); }

void say(const struct provider *provider, OrtLoggingLevel level, const char *message) {
  ort->ReleaseStatus(ort->Logger_LogMessage(provider->logger, level, message, "Tilewright", 0, ""));
}

void warn(const struct provider *provider, const char *format, ...) {
  char message[4096];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  say(provider, ORT_LOGGING_LEVEL_WARNING, message);
}

/* ONNX Runtime stores a provider's options among the session's, with this before each name. */
#define OPTION_PREFIX "ep.tilewrightexecutionprovider."

/* The name of the provider's option that a key of the session's stands for, or NULL. */
const char *option_name(const char *key) {
  size_t length = strlen(OPTION_PREFIX);
  return strncmp(key, OPTION_PREFIX, length) == 0 ? key + length : NULL;
}

const char *option(const struct provider *provider, const char *name) {
  char key[64];
  snprintf(key, sizeof key, OPTION_PREFIX "%s", name);
  return ort->GetKeyValue(provider->config, key);
}

/* Whether the session replaces a weight with AddInitializer. The graph still shows the old one, and
 * no function lists the new ones. But AddInitializer refuses a name that it has been given before,
 * so this tries it on a copy of the options. */
OrtStatus *is_replaced(const struct provider *provider, const char *weight, bool *replaced) {
  float number = 0;
  OrtMemoryInfo *memory = NULL;
  OrtValue *value = NULL;
  OrtSessionOptions *copy = NULL;
  OrtStatus *status = ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory);
  if (!status)
    status = ort->CreateTensorWithDataAsOrtValue(memory, &number, sizeof number, (int64_t[]){1}, 1,
                                                 ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &value);
  if (!status) status = ort->CloneSessionOptions(provider->options, &copy);
  OrtStatus *refusal = status ? NULL : ort->AddInitializer(copy, weight, value);
  *replaced = refusal != NULL;
  ort->ReleaseStatus(refusal);
  ort->ReleaseSessionOptions(copy);
  ort->ReleaseValue(value);
  ort->ReleaseMemoryInfo(memory);
  return status;
}

static const char *provider_name(const OrtEp *table) { return PROVIDER_NAME; }

static void release_parts(OrtEp *table, OrtNodeComputeInfo **parts, size_t count) {
  for (size_t i = 0; i < count; i++) close_part((struct part *)parts[i]);
}

static void release_provider(OrtEpFactory *factory, OrtEp *table) {
  struct provider *provider = (struct provider *)table;
  drop_claims(provider);
  ort->ReleaseStatus(provider->refusal);
  ort->ReleaseSessionOptions(provider->options);
  ort->ReleaseKeyValuePairs(provider->config);
  free(provider);
}

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t num_devices,
                                  const OrtSessionOptions *options, const OrtLogger *logger,
                                  OrtEp **result) {
  struct provider *provider = calloc(1, sizeof *provider);
  if (!provider) return no_memory();
  OrtStatus *status = ort->GetSessionOptionsConfigEntries(options, &provider->config);
  if (!status) status = ort->CloneSessionOptions(options, &provider->options);
  if (status) {
    release_provider(factory, &provider->table);
    return status;
  }
  provider->logger = logger;
  provider->most_threads = twi_usable_cpus();
  pthread_mutex_init(&provider->lock, NULL);
  pthread_mutex_init(&provider->compiling, NULL);
  OrtEp *table = *result = &provider->table;
  table->ort_version_supported = ORT_API_VERSION;
  table->GetName = provider_name;
  table->GetCapability = get_capability;
  table->Compile = compile;
  table->ReleaseNodeComputeInfos = release_parts;
  table->OnRunStart = on_run_start;
  table->OnRunEnd = on_run_end;
  return NULL;
}

static OrtStatus *find_the_cpu(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                               size_t num_devices, OrtEpDevice **found, size_t room,
                               size_t *num_found) {
  *num_found = 0;
  for (size_t i = 0; i < num_devices && room > 0; i++) {
    if (ort->HardwareDevice_Type(devices[i]) != OrtHardwareDeviceType_CPU) continue;
    TRY(ort->GetEpApi()->CreateEpDevice(factory, devices[i], NULL, NULL, found));
    *num_found = 1;
    break;
  }
  return NULL;
}

static const char *factory_name(const OrtEpFactory *factory) { return PROVIDER_NAME; }
static const char *vendor(const OrtEpFactory *factory) { return "Tilewright"; }
static uint32_t vendor_id(const OrtEpFactory *factory) { return 0; }
static const char *version(const OrtEpFactory *factory) { return tilewright_version; }
static bool uses_streams(const OrtEpFactory *factory) { return false; }

static OrtStatus *no_transfer(OrtEpFactory *factory, OrtDataTransferImpl **transfer) {
  *transfer = NULL;
  return NULL;
}

/* It is never freed, and the library is never unloaded, since a session that the garbage collector
 * has not yet reached may outlive the library's registration. */
static OrtEpFactory the_factory;

__attribute__((visibility("default"))) OrtStatus *
CreateEpFactories(const char *name, const OrtApiBase *base, const OrtLogger *logger,
                  OrtEpFactory **factories, size_t room, size_t *count) {
  if (!(ort = base->GetApi(ORT_API_VERSION))) {
    ort = base->GetApi(1);
    return fail(ORT_FAIL, "the provider needs ONNX Runtime 1.%d or later, not %s; upgrade it",
                ORT_API_VERSION, base->GetVersionString());
  }
  if (room < 1) return fail(ORT_INVALID_ARGUMENT, "there is no room for the provider's factory");
  TRY(find_terminate_flag());
  OrtEpFactory *factory = &the_factory;
  factory->ort_version_supported = ORT_API_VERSION;
  factory->GetName = factory_name;
  factory->GetVendor = vendor;
  factory->GetVendorId = vendor_id;
  factory->GetVersion = version;
  factory->GetSupportedDevices = find_the_cpu;
  factory->CreateEp = create_provider;
  factory->ReleaseEp = release_provider;
  factory->CreateDataTransfer = no_transfer;
  factory->IsStreamAware = uses_streams;
  factories[0] = factory;
  *count = 1;
  return NULL;
}

__attribute__((visibility("default"))) OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) {
  return NULL;
}
