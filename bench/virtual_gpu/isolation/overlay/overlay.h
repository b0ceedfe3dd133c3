/* A copy-on-write view of the file system, for every program that calls the C library.

   The real files are the lower layer, and are only read. LAYERS/files/PATH is the program's own version of PATH. A file
   at LAYERS/deleted/PATH hides the real PATH and all below it. All state is in those two trees, so processes share it.
   A few folders have an upper layer of their own, which lasts longer than one launch or is in shared memory.

   Our own functions return -errno, as the kernel does. Most run between vfork and exec, so they allocate nothing. */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Takes the place of a function of the C library, under a C name that does not clash with its declaration. */
#define HOOK(type, name, ...)                                                            \
  __attribute__((visibility("default"))) type hook_##name(__VA_ARGS__) __asm__(#name); \
  type hook_##name(__VA_ARGS__)
#define ALIAS(name, of) \
  extern __typeof__(hook_##of) hook_##name __asm__(#name) __attribute__((alias(#of), visibility("default")));
#define REAL(name)                               \
  ({                                             \
    static void *found;                          \
    if (!found) found = dlsym(RTLD_NEXT, #name); \
    (__typeof__(hook_##name) *)found;            \
  })

#define SYS(name, ...) SYS_(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0)
#define SYS_(number, a, b, c, d, e, ...) kernel(number, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e))
#define TRY(call)                    \
  do {                               \
    long failure = (call);           \
    if (failure < 0) return failure; \
  } while (0)

static inline long kernel(long number, long a, long b, long c, long d, long e) {
  register long r10 __asm__("r10") = d, r8 __asm__("r8") = e;
  __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8) : "rcx", "r11", "memory");
  return number;
}

/* The kernel's way to fail, turned into the C library's. */
static inline long done(long result) { return result < 0 ? (errno = -result, -1) : result; }

enum { LONGEST = PATH_MAX / 2, MOST_LISTED = 64 }; /* a path and the name of a layer fit in PATH_MAX together */

#define RESTRICTED "VGPU_OVERLAY_RESTRICTED" /* set where an ancestor has already applied the Landlock rules */
#define CONNECTIONS_CHECKED "VGPU_CONNECTIONS_CHECKED" /* set for a program whose arguments show that it only reads */

/* A link in the upper layer that starts so stands for a large real file, which was moved and not yet written. */
#define STAND_IN "/proc/self/root/."

/* Each list ends with NULL. files.py writes them. */
typedef struct {
  const char *library, *scratch, *own_code, *bytecode_layer;
  const char *passed[MOST_LISTED];    /* folders that are really written */
  const char *downloads[MOST_LISTED]; /* and those that are, but only during a download */
  const char *special[MOST_LISTED], *special_layers[MOST_LISTED]; /* folders with an upper layer of their own */
  char layers[LONGEST], files[LONGEST], deleted[LONGEST];
  bool only_logs; /* every folder is really written, and all that we do is log what is read */
} settings;

typedef struct {
  char path[PATH_MAX]; /* as the program sees it: absolute, with no links or dots */
  char real[PATH_MAX]; /* where to read it. For a folder in both layers, the lower */
  mode_t type;         /* 0 if there is nothing */
  off_t size;
  struct timespec modified;
  bool passed;         /* in a writable folder */
  bool upper, lower;   /* which layers show something here */
  bool marked;         /* something in this folder is deleted */
  bool stand_in;
  bool diverted; /* the kernel would not find it under the name that was given */
} place;

#pragma GCC visibility push(hidden) /* or these would take the place of a program's own */

/* paths.c */
const settings *folders(void);
const char *value_in(char *const *environment, const char *name);
bool within(const char *path, const char *folder);
const char *layer_holding(const char *path);
const char *layer_of(const char *path);
char *joined(char *out, const char *first, const char *second);
const char *as_seen(const char *path);
char *link_to_descriptor(char *out, int descriptor);
int locate(int folder, const char *name, bool follow, place *at);
int find(int folder, const char *name, bool follow, place *at);

/* changes.c */
int prepare_open(int folder, const char *name, int flags, place *at);
int prepare_new(int folder, const char *name, place *at);
int prepare_change(int folder, const char *name, int flags, place *at);
int truncate_file(const char *name, off_t length);
int remove_entry(int folder, const char *name, int flags);
int rename_entry(int old_folder, const char *old, int new_folder, const char *new, unsigned flags);
int link_entry(int old_folder, const char *old, int new_folder, const char *new, int flags);

/* listing.c */
typedef int visitor(const char *name, ino_t inode, unsigned char type, void *context);
int each_real_entry(const char *folder, visitor *visit, void *context);
int each_entry(const place *folder, visitor *visit, void *context);

/* log.c */
int log_read(int result, const place *at);
void log_listing(const place *folder);

/* sparse.c */
long copy_bytes(int from, off_t *offset, int to, size_t most);

/* kernel.c */
void catch_raw_calls_of(void *code);
bool kernel_forbids_writes(void);

/* static_programs.c */
bool may_start(const char *name, bool searched, char *const *environment);

#pragma GCC visibility pop
