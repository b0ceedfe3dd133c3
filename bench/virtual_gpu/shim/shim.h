/* A shim in place of the CUDA runtime and driver, cuBLAS, cuDNN, NCCL and NVML. See docs/virtual-gpu.md.
 *
 * A function here declares only the leading arguments that it reads, which the x86-64 calling convention allows.
 * Every other function of those libraries is generated as a weak stub that fails by name. */
#ifndef SHIM_H
#define SHIM_H

#include <driver_types.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#define SUCCEEDS(name) int name(void) { return 0; }
#define ANSWERS(name, type, value) int name(type *out) { *out = (value); return 0; }
#define CREATES(name, type) int name(void **out) { return !(*out = calloc(1, sizeof(type))); }
#define DESTROYS(name) int name(void *made) { free(made); return 0; }
#define ALIAS(name, other) extern __typeof(other) name __attribute__((alias(#other)));
#define CALLER __builtin_return_address(0)

/* Copies up to this size really happen. Python computes every other value that is needed. */
enum { VALUED_BYTES = 65536 }; /* enough for the list of modules that DeepSpeed's ranks compare */

/* The order is that of cost_model.py. */
enum cause { COMPUTE, MEMORY, COMMUNICATION, OFFLOAD, LAUNCH, CAUSES };

/* A moment, as the seconds that each cause has put on the critical path to it. */
typedef struct { double by[CAUSES]; } moment;

/* What runtime.py's `begin` gives, from the cost model. */
typedef struct {
  double outside_bytes, call_s, launch_s, kernel_s, queue_depth, map_s, malloc_s, free_s_per_byte;
  double host_link_bytes_per_s, pageable_frac, lag_frac;
} constants;
enum { PRICED_SIZES = 41 };
typedef struct { double network_only, multiprocessors_frac, seconds[PRICED_SIZES]; /* for 1, 2, 4 ... bytes */ } price;
typedef void pricing(int ranks, int pattern, price *out);

extern constants model;
extern pricing *price_collective;

/* Resources that serve one transfer at a time, whatever its stream. */
enum channel { NO_CHANNEL, TO_DEVICE, TO_HOST, FABRIC, NETWORK, CHANNELS };

/* clock.c */
void enqueue(void *stream, enum channel channel, enum cause cause, double seconds, const char *name, size_t bytes);
void enqueue_collective(void *stream, const price *cost, const char *name, size_t bytes);
void launch(void *stream);
void wait_for_stream(void *stream);
int cudaDeviceSynchronize(void);
void vgpu_charge(int cause, double seconds);
void vgpu_host_works(int cause, double seconds);
void python_calls(void);
uint64_t launches_so_far(void);

/* kernels.c */
const char *file_of(void *code);
int launch_for(void *caller, void *stream);

/* trace.c, whose callers hold the clock's lock */
void trace_span(void *stream, double start_s, double seconds, const char *name, size_t bytes);
void trace_lengthen(double seconds);

/* memory.c */
size_t memory_total(void);
size_t memory_free(int device);

/* device.c */
extern __thread int current_device;
int fail(int error);
int unknown_call(const char *name);
const char *card_name(void);
long card_number(const char *variable);

#endif
