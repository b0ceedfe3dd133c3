/* The C library's functions that take a name and change nothing. */
#include "overlay.h"

/* A folder in both layers has the identity of the lower, which is the one that is opened, and the upper's mode and time. */
static bool upper_status(place *at, struct stat *status) {
  if (at->type != S_IFDIR || !at->upper || !at->lower) return false;
  return !SYS(stat, joined(at->real, layer_of(at->path), at->path), status);
}

/* A file's size and time count as read: Python and `datasets` go by them alone, where they have a cached result. */
static int look_up(int folder, const char *name, int flags, place *at) {
  return log_read(find(folder, name, !(flags & AT_SYMLINK_NOFOLLOW), at), at);
}

static bool means_descriptor(const char *name, int flags) { return (flags & AT_EMPTY_PATH) && (!name || !*name); }

HOOK(int, fstatat, int folder, const char *name, struct stat *status, int flags) {
  place at;
  struct stat upper;
  if (means_descriptor(name, flags)) return done(SYS(newfstatat, folder, name, status, flags));
  long result = look_up(folder, name, flags, &at) ?: SYS(newfstatat, AT_FDCWD, at.real, status, flags);
  if (!result && upper_status(&at, &upper)) status->st_mode = upper.st_mode, status->st_mtim = upper.st_mtim;
  return done(result);
}
HOOK(int, stat, const char *name, struct stat *status) { return hook_fstatat(AT_FDCWD, name, status, 0); }
HOOK(int, lstat, const char *name, struct stat *status) { return hook_fstatat(AT_FDCWD, name, status, AT_SYMLINK_NOFOLLOW); }
ALIAS(fstatat64, fstatat) ALIAS(stat64, stat) ALIAS(lstat64, lstat)

/* What was built before glibc 2.33 calls these instead, as most wheels do. */
HOOK(int, __xstat, int version, const char *name, struct stat *status) { return hook_stat(name, status); }
HOOK(int, __lxstat, int version, const char *name, struct stat *status) { return hook_lstat(name, status); }
HOOK(int, __fxstatat, int version, int folder, const char *name, struct stat *status, int flags) {
  return hook_fstatat(folder, name, status, flags);
}
ALIAS(__xstat64, __xstat) ALIAS(__lxstat64, __lxstat) ALIAS(__fxstatat64, __fxstatat)

#ifdef STATX_TYPE
HOOK(int, statx, int folder, const char *name, int flags, unsigned mask, struct statx *status) {
  place at;
  struct stat upper;
  if (means_descriptor(name, flags)) return done(SYS(statx, folder, name, flags, mask, status));
  long result = look_up(folder, name, flags, &at) ?: SYS(statx, AT_FDCWD, at.real, flags, mask, status);
  if (!result && upper_status(&at, &upper)) {
    status->stx_mode = upper.st_mode;
    status->stx_mtime.tv_sec = upper.st_mtim.tv_sec;
    status->stx_mtime.tv_nsec = upper.st_mtim.tv_nsec;
  }
  return done(result);
}
#endif

HOOK(int, faccessat, int folder, const char *name, int mode, int flags) {
  place at;
  if (means_descriptor(name, flags)) return REAL(faccessat)(folder, name, mode, flags);
  return done(look_up(folder, name, flags, &at)) ?: REAL(faccessat)(AT_FDCWD, at.real, mode, flags);
}
HOOK(int, access, const char *name, int mode) { return hook_faccessat(AT_FDCWD, name, mode, 0); }
HOOK(int, eaccess, const char *name, int mode) { return hook_faccessat(AT_FDCWD, name, mode, AT_EACCESS); }
ALIAS(euidaccess, eaccess)

HOOK(ssize_t, readlinkat, int folder, const char *name, char *out, size_t size) {
  place at;
  if (name && !*name) return done(SYS(readlinkat, folder, name, out, size));
  long length = find(folder, name, false, &at) ?: SYS(readlink, at.real, at.path, PATH_MAX - 1);
  if (length < 0) return done(length);
  at.path[length] = 0;
  length = strnlen(as_seen(at.path), size);
  memcpy(out, as_seen(at.path), length);
  return length;
}
HOOK(ssize_t, readlink, const char *name, char *out, size_t size) { return hook_readlinkat(AT_FDCWD, name, out, size); }
ALIAS(__readlink_chk, readlink) ALIAS(__readlinkat_chk, readlinkat) /* these only take one more argument */

HOOK(char *, realpath, const char *name, char *out) {
  place at;
  if (done(find(AT_FDCWD, name, true, &at))) return NULL;
  return out ? strcpy(out, at.path) : strdup(at.path);
}
HOOK(char *, canonicalize_file_name, const char *name) { return hook_realpath(name, NULL); }
ALIAS(__realpath_chk, realpath)

HOOK(char *, getcwd, char *out, size_t size) {
  char real[PATH_MAX];
  if (done(SYS(getcwd, real, sizeof real)) < 0) return NULL;
  const char *path = as_seen(real);
  if ((out || size) && strlen(path) >= size) return errno = ERANGE, NULL;
  if (!out) out = malloc(size ?: strlen(path) + 1);
  return out ? strcpy(out, path) : NULL;
}
HOOK(char *, get_current_dir_name, void) { return hook_getcwd(NULL, 0); }
ALIAS(__getcwd_chk, getcwd)

#define READS(type, function, follow, arguments, ...)                       \
  HOOK(type, function, __VA_ARGS__) {                                       \
    place at;                                                               \
    return done(find(AT_FDCWD, name, follow, &at)) ?: REAL(function) arguments; \
  }

READS(int, chdir, true, (at.real), const char *name)
READS(int, statfs, true, (at.real, out), const char *name, void *out)
READS(int, statvfs, true, (at.real, out), const char *name, void *out)
READS(long, pathconf, true, (at.real, which), const char *name, int which)
READS(ssize_t, getxattr, true, (at.real, key, out, size), const char *name, const char *key, void *out, size_t size)
READS(ssize_t, lgetxattr, false, (at.real, key, out, size), const char *name, const char *key, void *out, size_t size)
READS(ssize_t, listxattr, true, (at.real, out, size), const char *name, char *out, size_t size)
READS(ssize_t, llistxattr, false, (at.real, out, size), const char *name, char *out, size_t size)
READS(int, inotify_add_watch, true, (watcher, at.real, mask), int watcher, const char *name, uint32_t mask)
ALIAS(statfs64, statfs) ALIAS(statvfs64, statvfs)
