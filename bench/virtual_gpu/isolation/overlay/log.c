/* Logs which real files a command reads, so that its results can be known to be out of date. reads.py parses the log.

   An entry is a letter, for a file its size and time, and a path, and it ends with a zero byte. */
#include "overlay.h"

enum { REMEMBERED = 1 << 14 };

/* Most names are looked up again and again. Two that share a slot only cost a second entry. */
static bool is_new(const char *entry) {
  static uint64_t logged[REMEMBERED];
  uint64_t hash = 14695981039346656037u; /* FNV-1a */
  while (*entry) hash = (hash ^ (unsigned char)*entry++) * 1099511628211u;
  if (logged[hash % REMEMBERED] == hash) return false;
  logged[hash % REMEMBERED] = hash;
  return true;
}

static void append(const char *label, const char *path, size_t length) {
  char entry[PATH_MAX], log[LONGEST];
  char *end = mempcpy(stpcpy(entry, label), path, length);
  *end++ = 0;
  if (!is_new(entry)) return;
  long file = SYS(open, joined(log, folders()->layers, "/reads"), O_WRONLY | O_APPEND | O_CLOEXEC);
  if (file < 0) return;
  SYS(write, file, entry, end - entry);
  SYS(close, file);
}

static bool is_the_kernels(const char *path) {
  return within(path, "/proc") || within(path, "/sys") || (within(path, "/dev") && !within(path, "/dev/shm"));
}

/* Passes on `result`, which is that of looking for `at`. */
int log_read(int result, const place *at) {
  char label[80];
  const char *package = strstr(at->path, "-packages/");
  if (!*at->path || is_the_kernels(at->path) || strstr(at->path, "/__pycache__")) return result;
  if (result == -ENOENT && !package) append("M", at->path, strlen(at->path));
  if (result || at->type != S_IFREG || at->upper) return result;
  if (package) { /* thousands of files are logged as one installed package */
    append("P", at->path, strchrnul(package + strlen("-packages/"), '/') - at->path);
  } else {
    sprintf(label, "F%ld %ld%09ld ", (long)at->size, (long)at->modified.tv_sec, at->modified.tv_nsec);
    append(label, at->path, strlen(at->path));
  }
  return result;
}

void log_listing(const place *folder) {
  if ((folder->lower || folder->passed) && !is_the_kernels(folder->path) && !strstr(folder->path, "-packages"))
    append("L", folder->path, strlen(folder->path));
}
