/* The part of ONNX Runtime's C interface that the provider uses, as of version 1.24.
 *
 * Its interface is tables of functions, which only ever grow at the end. Here each table is a union
 * with only the members that we need, and AT gives a member's position, counted in pointers.
 * The tests compare every position, type and constant with ONNX Runtime's own headers. */
#ifndef TILEWRIGHT_ORT_API_H
#define TILEWRIGHT_ORT_API_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ORT_API_VERSION 24

#define OPAQUE(name) typedef struct name name
#define TABLE(name) typedef union name name
#define AT(position, member)           \
  struct {                             \
    void *before_##position[position]; \
    member;                            \
  }

OPAQUE(OrtEpDevice);
OPAQUE(OrtEpGraphSupportInfo);
OPAQUE(OrtGraph);
OPAQUE(OrtHardwareDevice);
OPAQUE(OrtKernelContext);
OPAQUE(OrtKeyValuePairs);
OPAQUE(OrtLogger);
OPAQUE(OrtMemoryInfo);
OPAQUE(OrtNode);
OPAQUE(OrtNodeComputeContext);
OPAQUE(OrtOpAttr);
OPAQUE(OrtRunOptions);
OPAQUE(OrtSessionOptions);
OPAQUE(OrtStatus);
OPAQUE(OrtDataTransferImpl);
OPAQUE(OrtTensorTypeAndShapeInfo);
OPAQUE(OrtTypeInfo);
OPAQUE(OrtValue);
OPAQUE(OrtValueInfo);

TABLE(OrtApi);
TABLE(OrtApiBase);
TABLE(OrtEp);
TABLE(OrtEpApi);
TABLE(OrtEpFactory);
TABLE(OrtModelEditorApi);
TABLE(OrtNodeComputeInfo);
TABLE(OrtNodeFusionOptions);

typedef enum OrtErrorCode { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2, ORT_INVALID_GRAPH = 10, ORT_EP_FAIL = 11 } OrtErrorCode;
typedef enum OrtLoggingLevel { ORT_LOGGING_LEVEL_INFO = 1, ORT_LOGGING_LEVEL_WARNING = 2 } OrtLoggingLevel;
typedef enum OrtHardwareDeviceType { OrtHardwareDeviceType_CPU = 0 } OrtHardwareDeviceType;
typedef enum OrtAllocatorType { OrtDeviceAllocator = 0 } OrtAllocatorType;
typedef enum OrtMemType { OrtMemTypeDefault = 0 } OrtMemType;
typedef enum ONNXType { ONNX_TYPE_UNKNOWN = 0, ONNX_TYPE_TENSOR = 1 } ONNXType;
typedef enum ONNXTensorElementDataType { ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT = 1, ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING = 8 } ONNXTensorElementDataType;
typedef enum OrtOpAttrType {
  ORT_OP_ATTR_UNDEFINED = 0,
  ORT_OP_ATTR_INT = 1,
  ORT_OP_ATTR_INTS = 2,
  ORT_OP_ATTR_FLOAT = 3,
  ORT_OP_ATTR_FLOATS = 4,
  ORT_OP_ATTR_STRING = 5,
  ORT_OP_ATTR_STRINGS = 6,
  ORT_OP_ATTR_GRAPH = 7,
  ORT_OP_ATTR_TENSOR = 8,
} OrtOpAttrType;

/* Tables that ONNX Runtime fills in. A function that returns a status returns NULL on success. */

union OrtApiBase {
  AT(0, const OrtApi *(*GetApi)(uint32_t));
  AT(1, const char *(*GetVersionString)(void));
};

union OrtApi {
  AT(0, OrtStatus *(*CreateStatus)(OrtErrorCode, const char *));
  AT(1, OrtErrorCode (*GetErrorCode)(const OrtStatus *));
  AT(2, const char *(*GetErrorMessage)(const OrtStatus *));
  AT(12, OrtStatus *(*CloneSessionOptions)(const OrtSessionOptions *, OrtSessionOptions **));
  AT(39, OrtStatus *(*CreateRunOptions)(OrtRunOptions **));
  AT(46, OrtStatus *(*RunOptionsSetTerminate)(OrtRunOptions *));
  AT(49, OrtStatus *(*CreateTensorWithDataAsOrtValue)(const OrtMemoryInfo *, void *, size_t, const int64_t *, size_t, ONNXTensorElementDataType, OrtValue **));
  AT(51, OrtStatus *(*GetTensorMutableData)(OrtValue *, void **));
  AT(55, OrtStatus *(*CastTypeInfoToTensorInfo)(const OrtTypeInfo *, const OrtTensorTypeAndShapeInfo **));
  AT(56, OrtStatus *(*GetOnnxTypeFromTypeInfo)(const OrtTypeInfo *, ONNXType *));
  AT(60, OrtStatus *(*GetTensorElementType)(const OrtTensorTypeAndShapeInfo *, ONNXTensorElementDataType *));
  AT(61, OrtStatus *(*GetDimensionsCount)(const OrtTensorTypeAndShapeInfo *, size_t *));
  AT(62, OrtStatus *(*GetDimensions)(const OrtTensorTypeAndShapeInfo *, int64_t *, size_t));
  AT(63, OrtStatus *(*GetSymbolicDimensions)(const OrtTensorTypeAndShapeInfo *, const char **, size_t));
  AT(69, OrtStatus *(*CreateCpuMemoryInfo)(OrtAllocatorType, OrtMemType, OrtMemoryInfo **));
  AT(90, OrtStatus *(*KernelContext_GetInput)(const OrtKernelContext *, size_t, const OrtValue **));
  AT(91, OrtStatus *(*KernelContext_GetOutput)(OrtKernelContext *, size_t, const int64_t *, size_t, OrtValue **));
  AT(93, void (*ReleaseStatus)(OrtStatus *));
  AT(94, void (*ReleaseMemoryInfo)(OrtMemoryInfo *));
  AT(96, void (*ReleaseValue)(OrtValue *));
  AT(97, void (*ReleaseRunOptions)(OrtRunOptions *));
  AT(100, void (*ReleaseSessionOptions)(OrtSessionOptions *));
  AT(150, OrtStatus *(*AddInitializer)(OrtSessionOptions *, const char *, const OrtValue *));
  AT(211, OrtStatus *(*CreateOpAttr)(const char *, const void *, int, OrtOpAttrType, OrtOpAttr **));
  AT(212, void (*ReleaseOpAttr)(OrtOpAttr *));
  AT(247, OrtStatus *(*Logger_LogMessage)(const OrtLogger *, OrtLoggingLevel, const char *, const char *, int, const char *));
  AT(272, OrtStatus *(*ReadOpAttr)(const OrtOpAttr *, OrtOpAttrType, void *, size_t, size_t *));
  AT(274, OrtStatus *(*KernelContext_ParallelFor)(const OrtKernelContext *, void (*)(void *, size_t), size_t, size_t, void *));
  AT(289, OrtStatus *(*GetValueInfoName)(const OrtValueInfo *, const char **));
  AT(290, OrtStatus *(*GetValueInfoTypeInfo)(const OrtValueInfo *, const OrtTypeInfo **));
  AT(291, const OrtModelEditorApi *(*GetModelEditorApi)(void));
  AT(297, const char *(*GetKeyValue)(const OrtKeyValuePairs *, const char *));
  AT(298, void (*GetKeyValuePairs)(const OrtKeyValuePairs *, const char *const **, const char *const **, size_t *));
  AT(300, void (*ReleaseKeyValuePairs)(OrtKeyValuePairs *));
  AT(307, OrtHardwareDeviceType (*HardwareDevice_Type)(const OrtHardwareDevice *));
  AT(317, const OrtEpApi *(*GetEpApi)(void));
  AT(318, OrtStatus *(*GetTensorSizeInBytes)(const OrtValue *, size_t *));
  AT(326, OrtStatus *(*ValueInfo_GetInitializerValue)(const OrtValueInfo *, const OrtValue **));
  AT(331, OrtStatus *(*ValueInfo_IsConstantInitializer)(const OrtValueInfo *, bool *));
  AT(332, OrtStatus *(*ValueInfo_IsFromOuterScope)(const OrtValueInfo *, bool *));
  AT(334, OrtStatus *(*Graph_GetModelPath)(const OrtGraph *, const char **));
  AT(336, OrtStatus *(*Graph_GetNumOperatorSets)(const OrtGraph *, size_t *));
  AT(337, OrtStatus *(*Graph_GetOperatorSets)(const OrtGraph *, const char **, int64_t *, size_t));
  AT(338, OrtStatus *(*Graph_GetNumInputs)(const OrtGraph *, size_t *));
  AT(339, OrtStatus *(*Graph_GetInputs)(const OrtGraph *, const OrtValueInfo **, size_t));
  AT(340, OrtStatus *(*Graph_GetNumOutputs)(const OrtGraph *, size_t *));
  AT(341, OrtStatus *(*Graph_GetOutputs)(const OrtGraph *, const OrtValueInfo **, size_t));
  AT(344, OrtStatus *(*Graph_GetNumNodes)(const OrtGraph *, size_t *));
  AT(345, OrtStatus *(*Graph_GetNodes)(const OrtGraph *, const OrtNode **, size_t));
  AT(346, OrtStatus *(*Graph_GetParentNode)(const OrtGraph *, const OrtNode **));
  AT(349, OrtStatus *(*Node_GetName)(const OrtNode *, const char **));
  AT(350, OrtStatus *(*Node_GetOperatorType)(const OrtNode *, const char **));
  AT(351, OrtStatus *(*Node_GetDomain)(const OrtNode *, const char **));
  AT(353, OrtStatus *(*Node_GetNumInputs)(const OrtNode *, size_t *));
  AT(354, OrtStatus *(*Node_GetInputs)(const OrtNode *, const OrtValueInfo **, size_t));
  AT(355, OrtStatus *(*Node_GetNumOutputs)(const OrtNode *, size_t *));
  AT(356, OrtStatus *(*Node_GetOutputs)(const OrtNode *, const OrtValueInfo **, size_t));
  AT(357, OrtStatus *(*Node_GetNumImplicitInputs)(const OrtNode *, size_t *));
  AT(358, OrtStatus *(*Node_GetImplicitInputs)(const OrtNode *, const OrtValueInfo **, size_t));
  AT(359, OrtStatus *(*Node_GetNumAttributes)(const OrtNode *, size_t *));
  AT(360, OrtStatus *(*Node_GetAttributes)(const OrtNode *, const OrtOpAttr **, size_t));
  AT(361, OrtStatus *(*Node_GetAttributeByName)(const OrtNode *, const char *, const OrtOpAttr **));
  AT(362, OrtStatus *(*OpAttr_GetTensorAttributeAsOrtValue)(const OrtOpAttr *, OrtValue **));
  AT(363, OrtStatus *(*OpAttr_GetType)(const OrtOpAttr *, OrtOpAttrType *));
  AT(364, OrtStatus *(*OpAttr_GetName)(const OrtOpAttr *, const char **));
  AT(365, OrtStatus *(*Node_GetNumSubgraphs)(const OrtNode *, size_t *));
  AT(366, OrtStatus *(*Node_GetSubgraphs)(const OrtNode *, const OrtGraph **, size_t, const char **));
  AT(368, OrtStatus *(*Node_GetEpName)(const OrtNode *, const char **));
  AT(378, OrtStatus *(*GetTensorData)(const OrtValue *, const void **));
  AT(379, OrtStatus *(*GetSessionOptionsConfigEntries)(const OrtSessionOptions *, OrtKeyValuePairs **));
  AT(390, bool (*TensorTypeAndShape_HasShape)(const OrtTensorTypeAndShapeInfo *));
  AT(414, OrtStatus *(*GetTensorElementTypeAndShapeDataReference)(const OrtValue *, ONNXTensorElementDataType *, const int64_t **, size_t *));
};

union OrtEpApi {
  AT(0, OrtStatus *(*CreateEpDevice)(OrtEpFactory *, const OrtHardwareDevice *, const OrtKeyValuePairs *, const OrtKeyValuePairs *, OrtEpDevice **));
  AT(2, OrtStatus *(*EpGraphSupportInfo_AddNodesToFuse)(OrtEpGraphSupportInfo *, const OrtNode *const *, size_t, const OrtNodeFusionOptions *));
};

union OrtModelEditorApi {
  AT(6, OrtStatus *(*CreateNode)(const char *, const char *, const char *, const char *const *, size_t, const char *const *, size_t, OrtOpAttr **, size_t, OrtNode **));
};

/* Tables that the provider fills in. `whole` gives each its full size, and what is left out is NULL. */

union OrtEpFactory {
  void *whole[18];
  AT(0, uint32_t ort_version_supported);
  AT(1, const char *(*GetName)(const OrtEpFactory *));
  AT(2, const char *(*GetVendor)(const OrtEpFactory *));
  AT(3, OrtStatus *(*GetSupportedDevices)(OrtEpFactory *, const OrtHardwareDevice *const *, size_t, OrtEpDevice **, size_t, size_t *));
  AT(4, OrtStatus *(*CreateEp)(OrtEpFactory *, const OrtHardwareDevice *const *, const OrtKeyValuePairs *const *, size_t, const OrtSessionOptions *, const OrtLogger *, OrtEp **));
  AT(5, void (*ReleaseEp)(OrtEpFactory *, OrtEp *));
  AT(6, uint32_t (*GetVendorId)(const OrtEpFactory *));
  AT(7, const char *(*GetVersion)(const OrtEpFactory *));
  AT(11, OrtStatus *(*CreateDataTransfer)(OrtEpFactory *, OrtDataTransferImpl **));
  AT(12, bool (*IsStreamAware)(const OrtEpFactory *));
};

union OrtEp {
  void *whole[15];
  AT(0, uint32_t ort_version_supported);
  AT(1, const char *(*GetName)(const OrtEp *));
  AT(2, OrtStatus *(*GetCapability)(OrtEp *, const OrtGraph *, OrtEpGraphSupportInfo *));
  AT(3, OrtStatus *(*Compile)(OrtEp *, const OrtGraph **, const OrtNode **, size_t, OrtNodeComputeInfo **, OrtNode **));
  AT(4, void (*ReleaseNodeComputeInfos)(OrtEp *, OrtNodeComputeInfo **, size_t));
  AT(8, OrtStatus *(*OnRunStart)(OrtEp *, const OrtRunOptions *));
  AT(9, OrtStatus *(*OnRunEnd)(OrtEp *, const OrtRunOptions *, bool));
};

union OrtNodeComputeInfo {
  void *whole[4];
  AT(0, uint32_t ort_version_supported);
  AT(1, OrtStatus *(*CreateState)(OrtNodeComputeInfo *, OrtNodeComputeContext *, void **));
  AT(2, OrtStatus *(*Compute)(OrtNodeComputeInfo *, void *, OrtKernelContext *));
  AT(3, void (*ReleaseState)(OrtNodeComputeInfo *, void *));
};

union OrtNodeFusionOptions {
  struct {
    uint32_t ort_version_supported;
    bool drop_constant_initializers;
  };
};

#endif
