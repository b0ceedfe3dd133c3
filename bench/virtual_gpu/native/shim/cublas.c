/* Each product is a launch on its handle's stream. Python, which sees the shapes, gives it a cost. */
#include "shim.h"

typedef struct { void *stream; } handle;

int vgpu_multiplied; /* so that Python notices an operator with products inside it, of which it sees no shapes */

#define LAUNCHES(name) int name(const handle *on) { vgpu_multiplied = 1; return launch_for(CALLER, on->stream); }

CREATES(cublasCreate_v2, handle)
CREATES(cublasLtCreate, handle)
CREATES(cublasLtMatmulDescCreate, handle)
CREATES(cublasLtMatmulPreferenceCreate, handle)
CREATES(cublasLtMatrixLayoutCreate, handle)
DESTROYS(cublasDestroy_v2)
DESTROYS(cublasLtDestroy)
DESTROYS(cublasLtMatmulDescDestroy)
DESTROYS(cublasLtMatmulPreferenceDestroy)
DESTROYS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDotEx)

int cublasGetMathMode(handle *on, int *mode) { return *mode = 0; }
int cublasGetPointerMode_v2(handle *on, int *mode) { return *mode = 0; }

int cublasSetStream_v2(handle *on, void *stream) {
  on->stream = stream;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void *on, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void *on, void *product, void *alpha, void *a, void *a_layout, void *b, void *b_layout, void *beta,
                   void *c, void *c_layout, void *d, void *d_layout, void *algorithm, void *workspace,
                   size_t workspace_bytes, void *stream) {
  vgpu_multiplied = 1;
  return launch_for(CALLER, stream);
}
