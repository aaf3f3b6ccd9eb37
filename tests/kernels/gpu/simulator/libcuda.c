// A stub of the CUDA driver functions that Triton's launcher calls. It only records the last launch.
#include <stdint.h>
#include <string.h>

uint32_t parameter_count;  // set by the caller, since a launch does not include it
uint64_t parameters[1024];
uint32_t configuration[7];  // the grid, the block, and the bytes of shared memory
uint64_t launched_function;
uint64_t launch_count;

int cuCtxGetCurrent(void **context) {
    *context = configuration;
    return 0;
}

int cuPointerGetAttribute(uint64_t *device_pointer, int attribute, uint64_t pointer) {
    *device_pointer = pointer;
    return 0;
}

int cuLaunchKernelEx(const void *launch_config, void *function, void **arguments, void **extra) {
    memcpy(configuration, launch_config, sizeof configuration);
    launched_function = (uint64_t)function;
    __atomic_add_fetch(&launch_count, 1, __ATOMIC_RELAXED);
    for (uint32_t index = 0; index < parameter_count; index++) memcpy(parameters + index, arguments[index], 8);
    return 0;
}
