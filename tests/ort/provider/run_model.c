/* run_model PROVIDER MODEL [COMPILED]: runs a model from x[1, 4] to y through ONNX Runtime's C API,
 * with the provider and nothing else, and prints y. With COMPILED, it also writes that model.
 * If the variable ZERO names a weight of one number, it replaces that by 0. */
#include <onnxruntime_c_api.h>
#include <stdio.h>

static const OrtApi *ort;

static void check(OrtStatus *status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

int main(int argc, char **argv) {
  ort = OrtGetApiBase()->GetApi(ORT_API_VERSION);
  OrtEnv *env;
  OrtSessionOptions *options;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "test", &env));
  check(ort->RegisterExecutionProviderLibrary(env, "Tilewright", argv[1]));
  check(ort->CreateSessionOptions(&options));
  const char *zero = getenv("ZERO"); /* ONNX Runtime then runs the nodes that read it. */
  check(ort->AddSessionConfigEntry(options, "session.disable_cpu_ep_fallback", zero ? "0" : "1"));
  if (argc > 3) {
    check(ort->AddSessionConfigEntry(options, "ep.context_enable", "1"));
    check(ort->AddSessionConfigEntry(options, "ep.context_file_path", argv[3]));
  }
  const OrtEpDevice *const *devices;
  size_t count;
  const char *keys[] = {"opt_level"}, *values[] = {"2"};
  check(ort->GetEpDevices(env, &devices, &count));
  for (size_t i = 0; i < count; i++)
    if (strcmp(ort->EpDevice_EpName(devices[i]), "TilewrightExecutionProvider") == 0)
      check(ort->SessionOptionsAppendExecutionProvider_V2(options, env, &devices[i], 1, keys, values, 1));
  float data[] = {1, 2, 3, 4}, number = 0, *result;
  OrtMemoryInfo *memory;
  OrtValue *weight, *x, *y = NULL;
  check(ort->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &memory));
  check(ort->CreateTensorWithDataAsOrtValue(memory, &number, sizeof number, (int64_t[]){1}, 1,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &weight));
  if (zero) check(ort->AddInitializer(options, zero, weight));
  OrtSession *session;
  check(ort->CreateSession(env, argv[2], options, &session));

  check(ort->CreateTensorWithDataAsOrtValue(memory, data, sizeof data, (int64_t[]){1, 4}, 2,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &x));
  check(ort->Run(session, NULL, (const char *[]){"x"}, (const OrtValue *[]){x}, 1,
                 (const char *[]){"y"}, 1, &y));
  check(ort->GetTensorSizeInBytes(y, &count));
  check(ort->GetTensorMutableData(y, (void **)&result));
  for (size_t i = 0; i < count / sizeof *result; i++) printf("%.9g\n", result[i]);
  ort->ReleaseValue(x);
  ort->ReleaseValue(y);
  ort->ReleaseMemoryInfo(memory);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseValue(weight);
  check(ort->UnregisterExecutionProviderLibrary(env, "Tilewright"));
  ort->ReleaseEnv(env);
}
