// Stands for libamdhip64. It saves the code object and each launch in the current folder.
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <elf.h>

static void save(const char *name, const void *bytes, size_t size) {
  FILE *file = fopen(name, "wb");
  fwrite(bytes, 1, size, file);
  fclose(file);
}

int hipSetDevice(int device) { return device != 0; }
int hipGetDevice(int *device) { return *device = 0; }
int hipModuleUnload(void *module) { return 0; }

int hipModuleLoadData(void **module, const Elf64_Ehdr *image) {
  if (memcmp(image->e_ident, ELFMAG, SELFMAG)) return 1;
  save("code.hsaco", image, image->e_shoff + image->e_shnum * image->e_shentsize);
  *module = (void *)image;
  return 0;
}

int hipModuleGetFunction(char **function, void *module, const char *name) {
  *function = strdup(name);
  return 0;
}

// `extra` holds a tag, the arguments' bytes, another tag, and a pointer to their size.
int hipModuleLaunchKernel(const char *function, unsigned blocks, unsigned y, unsigned z,
                          unsigned threads, unsigned thread_y, unsigned thread_z, unsigned lds,
                          uintptr_t stream, void **parameters, void **extra) {
  FILE *file = fopen("launch.txt", "w");
  fprintf(file, "%s %u %u %lu", function, blocks * y * z, threads * thread_y * thread_z, stream);
  fclose(file);
  save("arguments.bin", extra[1], *(size_t *)extra[3]);
  return 0;
}

// The loader wants every name, and no launch should call these.
#define UNUSED(name) int name() { return 1; }
UNUSED(hipDeviceGetAttribute) UNUSED(hipDeviceGetName) UNUSED(hipEventCreate)
UNUSED(hipEventDestroy) UNUSED(hipEventElapsedTime) UNUSED(hipEventRecord)
UNUSED(hipEventSynchronize) UNUSED(hipFree) UNUSED(hipGetDeviceCount)
UNUSED(hipGetDevicePropertiesR0600) UNUSED(hipGetLastError) UNUSED(hipHostFree)
UNUSED(hipHostMalloc) UNUSED(hipMalloc) UNUSED(hipMemcpy) UNUSED(hipMemcpyAsync)
UNUSED(hipMemcpyPeerAsync) UNUSED(hipModuleGetGlobal) UNUSED(hipModuleLaunchCooperativeKernel)
UNUSED(hipStreamCreate) UNUSED(hipStreamDestroy) UNUSED(hipStreamSynchronize)
const char *hipGetErrorName(int error) { return "the mock refused"; }
const char *hipGetErrorString(int error) { return "the mock refused"; }
