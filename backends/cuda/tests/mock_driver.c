// Stands in for libcuda.so.1, with two devices. It runs nothing, and prints what it is asked.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local CUcontext current;
int quiet, fail_next_launch;
const char* sizes = "";  // The test gives each parameter's: 4, 8, or m for a TMA descriptor.

#define SAY(...) (quiet ? 0 : (printf(__VA_ARGS__), fflush(stdout)))

CUresult cuGetErrorString(CUresult error, const char** text) { return *text = "out of luck", 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = (CUcontext)(size_t)(100 + device), device > 1;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, 0; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, 0; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return *module = (CUmodule)current, memcmp(image, "\177ELF", 4) != 0;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  char* text = malloc(200);
  snprintf(text, 200, "\"name\": \"%s\", \"loaded_in\": %zu", name, (size_t)module);
  return *function = (CUfunction)text, 0;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return SAY("{\"allow\": %d}\n", value), attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
}
CUresult cuTensorMapEncodeTiled(
    CUtensorMap* map, CUtensorMapDataType dtype, cuuint32_t rank, void* address, const cuuint64_t* shape,
    const cuuint64_t* strides, const cuuint32_t* tile, const cuuint32_t* steps, CUtensorMapInterleave interleave,
    CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!quiet) snprintf((char*)map, sizeof *map, "[%zu, %lu, %lu, %lu]", (size_t)address, shape[0], shape[1], strides[0]);
  return (size_t)map % 64 != 0;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
  if (fail_next_launch) return fail_next_launch = 0, 1;
  if (quiet) return 0;
  int cluster = 1, early = 0;
  for (CUlaunchAttribute* each = config->attrs; each < config->attrs + config->numAttrs; each++) {
    if (each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = each->value.clusterDim.x;
    if (each->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) early = 1;
  }
  printf("{%s, \"context\": %zu, \"grid\": [%u, %u], \"block\": %u, \"shared\": %u, \"cluster\": %d, \"early\": %d, \"parameters\": [",
         (char*)function, (size_t)current, config->gridDimX, config->gridDimY, config->blockDimX,
         config->sharedMemBytes, cluster, early);
  for (int at = 0; sizes[at]; at++) {
    if (at) printf(", ");
    if (sizes[at] == 'm') printf("%s", (char*)parameters[at]);
    else printf("%lld", sizes[at] == '4' ? *(int*)parameters[at] : *(long long*)parameters[at]);
  }
  return SAY("]}\n"), 0;
}
