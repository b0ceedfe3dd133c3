/* Device and pinned memory are address space that is almost never written, so they cost the host next to nothing. */
#include "shim.h"

#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

enum { PAGE_BYTES = 2 << 20, ARENA_CARDS = 16, DRIVER_OUT_OF_MEMORY = 2 };
enum place { ON_DEVICE, PINNED, REGISTERED, ADDRESSES_ONLY, PLACES };

typedef struct region {
  char *start;
  size_t bytes;
  enum place place;
  int device;
  struct region *next;
} region;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static region *regions; /* from the highest address down */
static size_t held[PLACES];
static size_t held_on_first; /* the part of held[ON_DEVICE] that is on device 0 */
static int holder;           /* the device that holds the rest */

/* What the driver and the context hold, and what each NCCL communicator adds. runtime.py sets them. */
size_t vgpu_context_bytes, vgpu_communicator_bytes;
int communicators_in_use;

size_t memory_installed(void) { return (size_t)card_number("VGPU_MEMORY_MIB") << 20; }
size_t memory_total(void) { return memory_installed() - ((size_t)card_number("VGPU_DRIVER_MIB") << 20); }
size_t vgpu_outside_bytes(void) { return vgpu_context_bytes + (size_t)communicators_in_use * vgpu_communicator_bytes; }

size_t vgpu_held_bytes(int device) { return !device ? held_on_first : device == holder ? held[ON_DEVICE] - held_on_first : 0; }

size_t memory_free(int device) {
  size_t used = vgpu_outside_bytes() + vgpu_held_bytes(device);
  return used < memory_installed() ? memory_installed() - used : 0;
}

size_t vgpu_pinned_bytes(void) { return held[PINNED]; }

static void remember(void *start, size_t bytes, enum place place) {
  region *made = malloc(sizeof *made);
  if (!made) abort();
  pthread_mutex_lock(&lock);
  region **link = &regions;
  while (*link && (*link)->start > (char *)start) link = &(*link)->next;
  *made = (region){start, bytes, place, current_device, *link};
  *link = made;
  held[place] += bytes;
  if (place == ON_DEVICE && !current_device) held_on_first += bytes;
  pthread_mutex_unlock(&lock);
}

static void *map(void *at, size_t bytes, int protection) {
  return mmap(at, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
}

/* torch's allocator breaks ties by address, so the order of segments must not be left to the kernel. Each takes the
 * highest gap that holds it, in an arena of our own. */
static char *device_address(size_t bytes) {
  static char *arena;
  size_t room = ARENA_CARDS * memory_total();
  if (!arena) arena = map(NULL, room, PROT_NONE);
  if (arena == MAP_FAILED) return NULL;
  bytes = (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
  char *end = arena + room;
  pthread_mutex_lock(&lock);
  for (region *each = regions; each && end >= arena + bytes; each = each->next)
    if (each->place == ON_DEVICE && each->start + each->bytes > end - bytes) end = each->start;
  pthread_mutex_unlock(&lock);
  return end >= arena + bytes ? end - bytes : NULL;
}

static int reserve(void **out, size_t bytes, enum place place) {
  *out = NULL;
  if (!bytes) return 0;
  char *at = place == ON_DEVICE ? device_address(bytes) : NULL;
  void *start = place == ON_DEVICE && !at ? MAP_FAILED : map(at, bytes, PROT_READ | PROT_WRITE);
  if (start == MAP_FAILED) return unknown_call("mmap of memory that is never written (is overcommit off?)");
  madvise(start, bytes, MADV_NOHUGEPAGE); /* or writing one scalar would cost 2 MiB */
  remember(*out = start, bytes, place);
  return 0;
}

static int release(void *start) {
  pthread_mutex_lock(&lock);
  for (region **link = &regions; *link; link = &(*link)->next) {
    region *found = *link;
    if (found->start != start) continue;
    *link = found->next;
    held[found->place] -= found->bytes;
    if (found->place == ON_DEVICE && !found->device) held_on_first -= found->bytes;
    if (found->place == ON_DEVICE) map(start, found->bytes, PROT_NONE);
    else if (found->place != REGISTERED) munmap(start, found->bytes);
    free(found);
    break;
  }
  pthread_mutex_unlock(&lock);
  return 0;
}

static struct cudaPointerAttributes attributes_of(const char *address) {
  struct cudaPointerAttributes found = {.type = cudaMemoryTypeUnregistered, .device = holder};
  pthread_mutex_lock(&lock);
  for (region *each = regions; each && !found.type; each = each->next) {
    if (address < each->start || address >= each->start + each->bytes) continue;
    found.type = each->place == PINNED || each->place == REGISTERED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    found.device = each->device;
  }
  pthread_mutex_unlock(&lock);
  return found;
}

/* There is one clock, so a second device would give times that belong to neither. The exception is what another rank
 * leaves on rank 0's device, which only takes memory there. */
static int hold_on(int device) {
  size_t elsewhere = held[ON_DEVICE] - vgpu_held_bytes(device);
  if (card_number("VGPU_RANK")) elsewhere = device ? elsewhere - held_on_first : 0;
  if (elsewhere)
    return unknown_call("how to follow a process that holds memory on a second GPU, as under DataParallel or "
                        "device_map=\"auto\": start one process for each GPU");
  if (device) holder = device;
  return 0;
}

int cudaMalloc(void **out, size_t bytes) {
  if (hold_on(current_device)) return cudaErrorNotSupported;
  vgpu_host_works(MALLOC, 1);
  return bytes > memory_free(current_device) ? fail(cudaErrorMemoryAllocation) : reserve(out, bytes, ON_DEVICE);
}

int cudaFree(void *start) {
  if (!start) return 0;
  cudaDeviceSynchronize();
  size_t before = held[ON_DEVICE];
  release(start);
  vgpu_host_works(MALLOC, 1);
  vgpu_host_works(FREED_BYTE, (double)(before - held[ON_DEVICE]));
  return 0;
}

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = memory_free(current_device), *total_bytes = memory_total();
  return 0;
}

int cudaHostAlloc(void **out, size_t bytes) { return reserve(out, bytes, PINNED); }
int cudaMallocHost(void **out, size_t bytes) { return reserve(out, bytes, PINNED); }
int cudaFreeHost(void *start) { return release(start); }
int cudaHostUnregister(void *start) { return release(start); }

int cudaHostRegister(void *start, size_t bytes) {
  remember(start, bytes, REGISTERED);
  return 0;
}

int cudaHostGetDevicePointer(void **out, void *start) {
  *out = start;
  return 0;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
  struct cudaPointerAttributes found = attributes_of(address);
  attributes->type = found.type, attributes->device = found.device;
  attributes->devicePointer = attributes->hostPointer = address;
  return 0;
}

/* Copies. */

int vgpu_read_back; /* so that Python notices an operator which acts on what its own kernels should have written */

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind direction, void *stream) {
  if (bytes <= VALUED_BYTES) memmove(to, from, bytes);
  int uploads = direction == cudaMemcpyHostToDevice;
  if (!uploads && direction != cudaMemcpyDeviceToHost) {
    launch(stream);
    return 0;
  }
  vgpu_read_back |= !uploads;
  int pinned = attributes_of(uploads ? from : to).type == cudaMemoryTypeHost;
  enqueue(stream, (entry){uploads ? COPY_TO_DEVICE : COPY_TO_HOST, .work = pinned ? PINNED_BYTE : PAGEABLE_BYTE, .amount = (double)bytes});
  /* Pageable memory goes through a staging buffer, so the host waits unless an upload fits in it. */
  if (!pinned && (!uploads || bytes > PAGE_BYTES)) wait_for_stream(stream);
  return 0;
}

int cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind direction) {
  cudaMemcpyAsync(to, from, bytes, direction, NULL);
  wait_for_stream(NULL);
  return 0;
}

int cudaMemsetAsync(void *to, int value, size_t bytes, void *stream) {
  if (bytes <= VALUED_BYTES) memset(to, value, bytes);
  launch(stream);
  return 0;
}

int cudaMemset(void *to, int value, size_t bytes) { return cudaMemsetAsync(to, value, bytes, NULL); }

/* The driver's virtual memory, behind expandable_segments. A handle is its size, plus one on device 0. */

int cuMemAddressReserve(void **out, size_t bytes) { return reserve(out, bytes, ADDRESSES_ONLY); }
int cuMemAddressFree(void *start) { return release(start); }

typedef struct { int type, handle_types, location_type, device; } properties; /* how CUmemAllocationProp begins */

int cuMemCreate(size_t *handle, size_t bytes, const properties *wanted) {
  if (hold_on(wanted->device)) return cudaErrorNotSupported;
  if (bytes > memory_free(wanted->device)) return DRIVER_OUT_OF_MEMORY;
  *handle = bytes + !wanted->device;
  held[ON_DEVICE] += bytes, held_on_first += wanted->device ? 0 : bytes;
  vgpu_host_works(MAPPED_PAGE, 1);
  return 0;
}

int cuMemRelease(size_t handle) {
  size_t on_first = handle & 1, bytes = handle - on_first;
  held[ON_DEVICE] -= bytes, held_on_first -= on_first * bytes;
  vgpu_host_works(MAPPED_PAGE, 1);
  return 0;
}

int cuMemGetAllocationGranularity(size_t *bytes) {
  *bytes = PAGE_BYTES;
  return 0;
}

SUCCEEDS(cuMemMap)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemSetAccess)
