/* Which file a name means. It is followed one part at a time, since a link in any layer may lead into any other. */
#include "overlay.h"

#include <pthread.h>

enum { MOST_LINKS = 40 };

static settings known;
static int downloads_running;

/* downloads.py calls this. It holds for the whole process, because a download may write from threads of its own. */
__attribute__((visibility("default"))) void vgpu_count_download(int change) {
  __atomic_add_fetch(&downloads_running, change, __ATOMIC_SEQ_CST);
}

const char *value_in(char *const *environment, const char *name) {
  size_t length = strlen(name);
  for (; environment && *environment; environment++)
    if (!strncmp(*environment, name, length) && (*environment)[length] == '=') return *environment + length + 1;
  return NULL;
}

static void read_settings(void) {
  static char text[32 * PATH_MAX];
  char name[PATH_MAX];
  const char *layers = value_in(environ, "VGPU_OVERLAY"); /* bash has a getenv of its own */
  long file = layers && strlen(layers) < LONGEST - 16 ? SYS(open, joined(name, layers, "/folders"), O_RDONLY) : -1;
  if (file < 0 || SYS(read, file, text, sizeof text - 2) <= 0) {
    static const char message[] = "virtual GPU: VGPU_OVERLAY names no overlay, so this program's writes cannot be held back\n";
    SYS(write, 2, message, sizeof message - 1);
    _exit(126);
  }
  SYS(close, file);
  const char *next = text, **fields[] = {&known.library, &known.scratch, &known.own_code, &known.bytecode_layer};
  const char **lists[] = {known.passed, known.downloads, known.special, known.special_layers};
  for (size_t i = 0; i < sizeof fields / sizeof *fields; next += strlen(next) + 1) *fields[i++] = next;
  for (size_t list = 0; list < sizeof lists / sizeof *lists; list++, next++) /* an empty name ends each */
    for (int i = 0; *next && i < MOST_LISTED - 1; next += strlen(next) + 1) lists[list][i++] = next;
  known.only_logs = known.passed[0] && !strcmp(known.passed[0], "/");
  strcpy(known.layers, layers);
  joined(known.files, layers, "/files");
  joined(known.deleted, layers, "/deleted");
}

/* Another library's constructor may open a file before ours has run. */
const settings *folders(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, read_settings);
  return &known;
}

char *joined(char *out, const char *first, const char *second) {
  strcpy(stpcpy(out, first), second);
  return out;
}

bool within(const char *path, const char *folder) {
  size_t length = strlen(folder);
  return length && !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

static bool is_library_bytecode(const char *path) {
  const char *bytecode = strstr(path, "/__pycache__");
  if (!bytecode || !within(bytecode, "/__pycache__")) return false;
  return strstr(path, "-packages/") || strstr(path, "/lib/python3") || within(path, known.own_code);
}

/* The upper layer that takes the changes to `path`. */
const char *layer_of(const char *path) {
  for (int i = 0; known.special[i]; i++)
    if (within(path, known.special[i])) return known.special_layers[i];
  return is_library_bytecode(path) ? known.bytecode_layer : known.files;
}

/* The upper layer that a real path lies in, if any. */
const char *layer_holding(const char *path) {
  for (const char *const *layer = folders()->special_layers; *layer; layer++)
    if (within(path, *layer)) return *layer;
  return within(path, known.files) ? known.files : within(path, known.bytecode_layer) ? known.bytecode_layer : NULL;
}

/* The kernel names a working folder or an open file by where it really is. */
const char *as_seen(const char *path) {
  const char *layer = layer_holding(path);
  return layer && path[strlen(layer)] ? path + strlen(layer) : path;
}

char *link_to_descriptor(char *out, int descriptor) {
  sprintf(out, descriptor == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/%d", descriptor);
  return out;
}

static long read_link(const char *path, char *target) {
  long length = SYS(readlink, path, target, PATH_MAX - 1);
  if (length >= 0) target[length] = 0;
  return length;
}

static bool is_listed(const char *path, const char *const *list) {
  while (*list && strcmp(path, *list)) list++;
  return *list;
}

static bool is_passed(const char *path) {
  return is_listed(path, known.passed) || (downloads_running && is_listed(path, known.downloads));
}

/* We never change the lower layer, so its last folder is remembered: an import asks about the same one again and again. */
static int lower_status(const char *path, struct stat *status) {
  static __thread char folder[LONGEST];
  status->st_mode = S_IFDIR;
  if (within(folder, path)) return 0;
  TRY(SYS(lstat, path, status));
  if (S_ISDIR(status->st_mode)) strcpy(folder, path);
  return 0;
}

/* `at` describes a folder, but its path has just gained a part. Makes it describe that. */
static int descend(place *at, struct stat *status) {
  char other[PATH_MAX];
  struct stat above;
  long result = -ENOENT;
  strcpy(at->real, at->path);
  if (at->passed && is_listed(at->path, known.special)) { /* /dev/shm, inside /dev */
    at->passed = false;
    at->lower = at->marked = true;
  }
  if (at->passed || is_passed(at->path)) {
    at->passed = true;
    at->upper = at->lower = at->marked = false;
    result = SYS(lstat, at->path, status);
  } else {
    if (at->marked) at->marked = !SYS(lstat, joined(other, known.deleted, at->path), &above);
    if (at->marked && !S_ISDIR(above.st_mode)) at->marked = at->lower = false;
    if (at->lower) at->lower = !(result = lower_status(at->path, status));
    const char *layer = layer_of(at->path);
    if (at->upper || layer != known.files) at->upper = !SYS(lstat, joined(other, layer, at->path), &above);
    if (at->upper && !(at->lower && S_ISDIR(above.st_mode) && S_ISDIR(status->st_mode))) {
      strcpy(at->real, other);
      *status = above;
      at->diverted = true;
      result = 0;
    }
  }
  at->type = result ? 0 : status->st_mode & S_IFMT;
  if (at->type == S_IFREG) at->size = status->st_size, at->modified = status->st_mtim;
  return result == -ENOENT || result == -ENOTDIR ? 0 : result;
}

/* Links of /proc to a pipe, a deleted file, or a file that is already open for writing (/dev/stdout) are the kernel's. */
static bool is_left_to_kernel(const place *at, const struct stat *link, const char *target, bool last) {
  bool for_writing = (link->st_mode & S_IWUSR) && !(link->st_mode & S_IWOTH);
  return last && within(at->path, "/proc") && (for_writing || strstr(target, ":[") || strstr(target, " (deleted)"));
}

/* Returns 1 if a link or `..` has put another name into `name`, which is then to be walked from the start. */
static int walk(char *name, bool follow, place *at) {
  char target[PATH_MAX];
  size_t length = 0;
  strcpy(at->path, "/");
  strcpy(at->real, "/");
  at->type = S_IFDIR;
  at->passed = known.only_logs;
  at->upper = at->lower = at->marked = !at->passed;
  at->stand_in = false;
  for (const char *part = as_seen(name), *rest;; part = rest) {
    bool slash = *part == '/';
    part += strspn(part, "/");
    rest = strchrnul(part, '/');
    if (slash && at->type != S_IFDIR && (at->type || *part)) return at->type ? -ENOTDIR : -ENOENT;
    if (!*part) return 0;
    if (*part == '.' && rest == part + 1) continue;

    size_t parent = length;
    *target = 0;
    if (within(part, "..")) {
      parent = strrchr(at->path, '/') - at->path;
    } else {
      struct stat status;
      at->path[length++] = '/';
      *(char *)mempcpy(at->path + length, part, rest - part) = 0;
      length += rest - part;
      TRY(descend(at, &status));
      if (at->type != S_IFLNK || !(follow || *rest || at->upper)) continue;
      TRY(read_link(at->real, target));
      if (at->upper && within(target, STAND_IN)) {
        strcpy(at->real, target + strlen(STAND_IN));
        at->type = S_IFREG;
        at->stand_in = true;
        continue;
      }
      if (!(follow || *rest) || is_left_to_kernel(at, &status, target, !*rest)) continue;
      if (*target == '/') parent = 0;
    }
    if (parent + 1 + strlen(target) + strlen(rest) >= LONGEST) return -ENAMETOOLONG;
    if (*target != '/') at->path[parent++] = '/';
    joined(at->path + parent, target, rest);
    strcpy(name, at->path);
    return 1;
  }
}

/* The last part need not exist. */
int locate(int folder, const char *name, bool follow, place *at) {
  char whole[PATH_MAX];
  folders();
  *at->path = 0;
  if (!name) return -EFAULT;
  if (!*name) return -ENOENT;
  *whole = 0;
  if (*name != '/') {
    TRY(folder == AT_FDCWD ? SYS(getcwd, whole, PATH_MAX) : read_link(link_to_descriptor(at->real, folder), whole));
    if (*whole != '/') return -ENOTDIR;
  }
  size_t length = strlen(whole);
  if (length + 1 + strlen(name) >= LONGEST) return -ENAMETOOLONG;
  joined(whole + length, length ? "/" : "", name);
  at->diverted = false;
  for (int turns = 0; turns < 4 * MOST_LINKS; turns++) { /* `..` takes a turn too */
    int result = walk(whole, follow, at);
    if (result <= 0) return result;
  }
  return -ELOOP;
}

int find(int folder, const char *name, bool follow, place *at) {
  TRY(locate(folder, name, follow, at));
  return at->type ? 0 : -ENOENT;
}
