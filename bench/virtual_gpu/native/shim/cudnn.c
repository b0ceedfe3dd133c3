/* Convolutions, batch norm and attention. Each is a launch on its handle's stream, by one engine with no workspace. */
#include "shim.h"

typedef struct { void *stream; } handle;

#define LAUNCHES(name) int name(const handle *on) { return launch_for(CALLER, on->stream); }

CREATES(cudnnCreate, handle)
CREATES(cudnnCreateTensorDescriptor, char)
DESTROYS(cudnnDestroy)
DESTROYS(cudnnDestroyTensorDescriptor)
DESTROYS(cudnnBackendDestroyDescriptor)
SUCCEEDS(cudnnSetTensorNdDescriptor)
SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize)
LAUNCHES(cudnnBackendExecute)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationBackwardEx)

int cudnnSetStream(handle *on, void *stream) {
  on->stream = stream;
  return 0;
}

int cudnnGetStream(const handle *on, void **stream) {
  *stream = on->stream;
  return 0;
}

int cudnnBackendCreateDescriptor(int type, void **out) { return !(*out = malloc(1)); }

/* From cudnnBackendAttributeType_t and cudnnBackendAttributeName_t. */
enum { TYPE_INT64 = 3, HEURISTIC_RESULTS = 202, CONFIGURATION_ENGINE = 300 };

/* Every number is zero, and every list is empty but that of engines. The caller has made the descriptors in it. */
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t room, int64_t *count, int64_t *elements) {
  if (count) *count = type == TYPE_INT64 || name == HEURISTIC_RESULTS || name == CONFIGURATION_ENGINE;
  if (type == TYPE_INT64 && room && elements) *elements = 0;
  return 0;
}

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void *on, int mode, int operations, void *x, void *z,
                                                             void *y, void *scale, void *activation, size_t *bytes) {
  return (int)(*bytes = 0);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *on, int mode, int operations, void *x, void *y, void *dy,
                                                      void *dz, void *dx, void *scale, void *activation, size_t *bytes) {
  return (int)(*bytes = 0);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *on, int mode, int operations, void *activation, void *x,
                                                         size_t *bytes) {
  return (int)(*bytes = 0);
}

/* The older interface to convolutions, which torch 1.13 uses. */

CREATES(cudnnCreateFilterDescriptor, char)
CREATES(cudnnCreateConvolutionDescriptor, char)
DESTROYS(cudnnDestroyFilterDescriptor)
DESTROYS(cudnnDestroyConvolutionDescriptor)
SUCCEEDS(cudnnSetFilterNdDescriptor)
SUCCEEDS(cudnnSetConvolutionNdDescriptor)
SUCCEEDS(cudnnSetConvolutionGroupCount)
SUCCEEDS(cudnnSetConvolutionMathType)
LAUNCHES(cudnnConvolutionForward)
LAUNCHES(cudnnConvolutionBackwardData)
LAUNCHES(cudnnConvolutionBackwardFilter)

typedef struct {
  int algorithm, status;
  float time_ms;
  size_t workspace_bytes;
  int is_deterministic, math_type;
} performance; /* how cudnnConvolutionFwdAlgoPerf_t and its two backward forms begin */

static int one_algorithm(int *count, performance *found) {
  *count = 1, *found = (performance){.is_deterministic = 1};
  return 0;
}

int cudnnGetConvolutionForwardAlgorithm_v7(void *on, void *x, void *w, void *convolution, void *y, int room, int *count,
                                           performance *found) {
  return one_algorithm(count, found);
}

int cudnnFindConvolutionForwardAlgorithmEx(void *on, void *x, void *x_data, void *w, void *w_data, void *convolution,
                                           void *y, void *y_data, int room, int *count, performance *found) {
  return one_algorithm(count, found);
}

int cudnnGetConvolutionForwardWorkspaceSize(void *on, void *x, void *w, void *convolution, void *y, int algorithm,
                                            size_t *bytes) {
  return (int)(*bytes = 0);
}

ALIAS(cudnnGetConvolutionBackwardDataAlgorithm_v7, cudnnGetConvolutionForwardAlgorithm_v7)
ALIAS(cudnnGetConvolutionBackwardFilterAlgorithm_v7, cudnnGetConvolutionForwardAlgorithm_v7)
ALIAS(cudnnFindConvolutionBackwardDataAlgorithmEx, cudnnFindConvolutionForwardAlgorithmEx)
ALIAS(cudnnFindConvolutionBackwardFilterAlgorithmEx, cudnnFindConvolutionForwardAlgorithmEx)
ALIAS(cudnnGetConvolutionBackwardDataWorkspaceSize, cudnnGetConvolutionForwardWorkspaceSize)
ALIAS(cudnnGetConvolutionBackwardFilterWorkspaceSize, cudnnGetConvolutionForwardWorkspaceSize)
