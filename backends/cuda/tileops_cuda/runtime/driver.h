// The runtime's side that faces the driver. It needs no Python, and runs without its lock.
//
// A program's host code checks its tensors, works out its grids, and then asks for two things: to
// encode a TMA descriptor, and to launch a kernel.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "abi.h"

enum { MOST_DEVICES = 64 };

// `DRIVER_FUNCTIONS` in native.py lists them in this order.
typedef struct {
  __typeof__(cuGetErrorString)* error_string;
  __typeof__(cuDevicePrimaryCtxRetain)* retain_context;
  __typeof__(cuCtxGetCurrent)* current_context;
  __typeof__(cuCtxSetCurrent)* set_context;
  __typeof__(cuModuleLoadData)* load_module;
  __typeof__(cuModuleGetFunction)* get_function;
  __typeof__(cuFuncSetAttribute)* set_attribute;
  __typeof__(cuTensorMapEncodeTiled)* encode_tiled;
  __typeof__(cuLaunchKernelEx)* launch;
} Driver;

typedef struct Kernel {
  struct Kernel* next;
  char* name;
  char* letters;  // One for each value that the host code passes, as library.py explains.
  int overlaps, cooperates;
  CUfunction functions[MOST_DEVICES];
  int shared_allowed[MOST_DEVICES];
} Kernel;

static Driver driver;
static CUcontext contexts[MOST_DEVICES];
static char SET_DEVICE, ENCODE;  // Their addresses stand for those requests.
static _Thread_local struct {
  int device;
  CUstream stream;
  char error[640];
} current;

void tileops_raise(const char* kind, const char* message) {
  snprintf(current.error, sizeof current.error, "%s", message);
}

static int failed(CUresult result, const char* action, const char* name) {
  if (result == CUDA_SUCCESS) return 0;
  const char* text = NULL;
  driver.error_string(result, &text);
  snprintf(current.error, sizeof current.error, "CUDA error: %s, while %s %s",
           text ? text : "unknown", action, name);
  return -1;
}

// Make a device's context current. A new thread has none, and keeps this one.
static int enter(int device, CUcontext* before) {
  *before = NULL;
  if (!contexts[device] && failed(driver.retain_context(&contexts[device], device), "opening", "the device"))
    return -1;
  driver.current_context(before);
  if (*before == contexts[device]) return 0;
  return failed(driver.set_context(contexts[device]), "selecting", "the device");
}

static void leave(int device, CUcontext before) {
  if (before && before != contexts[device]) driver.set_context(before);
}

Kernel* tileops_new_kernel(Kernel* next, const char* name, const char* letters, int overlaps, int cooperates) {
  Kernel* kernel = calloc(1, sizeof(Kernel));
  *kernel = (Kernel){next, strdup(name), strdup(letters), overlaps, cooperates};
  return kernel;
}

// Gives why it failed, or NULL.
const char* tileops_load(Kernel* kernels, const void* cubin, int device) {
  CUcontext before;
  CUmodule module;
  if (device < 0 || device >= MOST_DEVICES) return "TileOPs uses only the first 64 devices";
  int status = enter(device, &before) || failed(driver.load_module(&module, cubin), "loading", kernels->name);
  for (Kernel* kernel = kernels; kernel && !status; kernel = kernel->next)
    status = failed(driver.get_function(&kernel->functions[device], module, kernel->name), "finding", kernel->name);
  leave(device, before);
  return status ? current.error : NULL;
}

int tileops_find(void* kernels, const char* name, void** found) {
  *found = NULL;
  if (!strcmp(name, "__tvm_set_device")) *found = &SET_DEVICE;
  if (!strcmp(name, "__tvm_tensormap_create_tiled")) *found = &ENCODE;
  for (Kernel* kernel = kernels; kernel; kernel = kernel->next)
    if (!strcmp(name, kernel->name)) *found = kernel;
  if (*found) return 0;
  snprintf(current.error, sizeof current.error, "the program calls %s, which TileOPs' runtime lacks", name);
  return -1;
}

// The descriptor, dtype, rank and address; then for each dimension its size, its stride, the tile's
// size and the tile's step; then four options.
static int encode(const TVMFFIAny* given) {
  int rank = given[2].v_int64;
  cuuint64_t sizes[5], strides[5];
  cuuint32_t tile[5], steps[5];
  const TVMFFIAny *lists = given + 4, *options = lists + 4 * rank;
  for (int axis = 0; axis < rank && axis < 5; axis++) {
    sizes[axis] = lists[axis].v_int64;
    strides[axis] = lists[rank + axis].v_int64;
    tile[axis] = lists[2 * rank + axis].v_int64;
    steps[axis] = lists[3 * rank + axis].v_int64;
  }
  CUresult result = driver.encode_tiled(
      given[0].v_ptr, given[1].v_int64, rank, given[3].v_ptr, sizes, strides + 1, tile, steps,
      options[0].v_int64, options[1].v_int64, options[2].v_int64, options[3].v_int64);
  return failed(result, "encoding", "a TMA descriptor");
}

static int launch(Kernel* kernel, TVMFFIAny* given, int count) {
  CUlaunchAttribute attributes[3];
  CUlaunchConfig config = {1, 1, 1, 1, 1, 1, 0, current.stream, attributes, 0};
  CUlaunchAttribute cluster = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, .value.clusterDim = {1, 1, 1}};
  void* parameters[count];
  float floats[count];
  int clustered = 0;
  for (int at = 0; at < count; at++) {
    int64_t value = given[at].v_int64;
    switch (kernel->letters[at]) {
      case 'v': parameters[at] = &given[at].v_int64; break;  // A narrower integer is its low bytes.
      case 'f': floats[at] = given[at].v_float64, parameters[at] = &floats[at]; break;
      case 'm': parameters[at] = given[at].v_ptr; break;
      case 'x': config.gridDimX = value; break;
      case 'y': config.gridDimY = value; break;
      case 'z': config.gridDimZ = value; break;
      case 'X': config.blockDimX = value; break;
      case 'Y': config.blockDimY = value; break;
      case 'Z': config.blockDimZ = value; break;
      case 'i': cluster.value.clusterDim.x = value, clustered = 1; break;
      case 'j': cluster.value.clusterDim.y = value, clustered = 1; break;
      case 'k': cluster.value.clusterDim.z = value, clustered = 1; break;
      case 's': config.sharedMemBytes = value; break;
    }
  }
  CUfunction function = kernel->functions[current.device];
  int* allowed = &kernel->shared_allowed[current.device];
  if ((int)config.sharedMemBytes > *allowed) {
    CUresult result = driver.set_attribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, config.sharedMemBytes);
    if (failed(result, "reserving shared memory for", kernel->name)) return -1;
    *allowed = config.sharedMemBytes;
  }
  if (clustered) attributes[config.numAttrs++] = cluster;
  // Only a kernel that waits for its inputs may start early, whether or not it is clustered.
  if (kernel->overlaps)
    attributes[config.numAttrs++] = (CUlaunchAttribute){
        .id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
        .value.programmaticStreamSerializationAllowed = 1};
  if (kernel->cooperates)
    attributes[config.numAttrs++] = (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
  return failed(driver.launch(&config, function, parameters, NULL), "launching", kernel->name);
}

int tileops_call(void* found, TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  if (found == &SET_DEVICE) return 0;  // The caller has entered the device, and will leave it.
  return found == &ENCODE ? encode(arguments) : launch(found, arguments, count);
}
