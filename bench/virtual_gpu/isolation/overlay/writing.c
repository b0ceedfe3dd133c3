/* The C library's functions that take a name and may change what it names. */
#include "overlay.h"

#include <sys/time.h>
#include <time.h>
#include <utime.h>

static int open_for(void *caller, int folder, const char *name, int flags, mode_t mode) {
  place at;
  long result = prepare_open(folder, name, flags, &at);
  if (!result && (flags & O_EXCL) && !at.passed && !strncmp(strrchr(at.path, '/'), "/.tmp", 5)) catch_raw_calls_of(caller);
  return done(result ?: SYS(open, at.real, flags, mode));
}

/* On x86_64 an optional argument arrives where any other would, and the kernel ignores a mode that it does not need. */
HOOK(int, openat, int folder, const char *name, int flags, mode_t mode) {
  return open_for(__builtin_return_address(0), folder, name, flags, mode);
}
HOOK(int, open, const char *name, int flags, mode_t mode) {
  return open_for(__builtin_return_address(0), AT_FDCWD, name, flags, mode);
}
HOOK(int, creat, const char *name, mode_t mode) { return open_for(NULL, AT_FDCWD, name, O_WRONLY | O_CREAT | O_TRUNC, mode); }
ALIAS(openat64, openat) ALIAS(__openat_2, openat) ALIAS(__openat64_2, openat)
ALIAS(open64, open) ALIAS(__open_2, open) ALIAS(__open64_2, open) ALIAS(creat64, creat)

static int flags_of(const char *mode) {
  int flags = *mode == 'w' ? O_CREAT | O_TRUNC : *mode == 'a' ? O_CREAT : 0;
  return flags | (flags || strchr(mode, '+') ? O_RDWR : 0) | (strchr(mode, 'x') ? O_EXCL : 0);
}

HOOK(FILE *, fopen, const char *name, const char *mode) {
  place at;
  return done(prepare_open(AT_FDCWD, name, flags_of(mode), &at)) ? NULL : REAL(fopen)(at.real, mode);
}
HOOK(FILE *, freopen, const char *name, const char *mode, FILE *stream) {
  place at;
  char link[32];
  if (done(prepare_open(AT_FDCWD, name ?: link_to_descriptor(link, fileno(stream)), flags_of(mode), &at))) return NULL;
  return REAL(freopen)(name || !at.passed ? at.real : NULL, mode, stream);
}
ALIAS(fopen64, fopen) ALIAS(freopen64, freopen)

HOOK(int, posix_spawn_file_actions_addopen, void *actions, int file, const char *name, int flags, mode_t mode) {
  place at;
  return -prepare_open(AT_FDCWD, name, flags, &at) ?: REAL(posix_spawn_file_actions_addopen)(actions, file, at.real, flags, mode);
}

/* `call` is given at.real, once `prepare` has made that safe to change. */
#define CHANGES(function, prepare, call, ...) \
  HOOK(int, function, __VA_ARGS__) {          \
    place at;                                 \
    return done(prepare ?: call);             \
  }
#define NEW(folder) prepare_new(folder, name, &at)
#define OLD(folder, name, flags) prepare_change(folder, name, flags, &at)
#define NO_FOLLOW AT_SYMLINK_NOFOLLOW

CHANGES(mkdirat, NEW(folder), SYS(mkdir, at.real, mode), int folder, const char *name, mode_t mode)
CHANGES(symlinkat, NEW(folder), SYS(symlink, target, at.real), const char *target, int folder, const char *name)
CHANGES(mknodat, NEW(folder), SYS(mknod, at.real, mode, device), int folder, const char *name, mode_t mode, dev_t device)
HOOK(int, mkdir, const char *name, mode_t mode) { return hook_mkdirat(AT_FDCWD, name, mode); }
HOOK(int, symlink, const char *target, const char *name) { return hook_symlinkat(target, AT_FDCWD, name); }
HOOK(int, mknod, const char *name, mode_t mode, dev_t device) { return hook_mknodat(AT_FDCWD, name, mode, device); }
HOOK(int, mkfifoat, int folder, const char *name, mode_t mode) { return hook_mknodat(folder, name, mode | S_IFIFO, 0); }
HOOK(int, mkfifo, const char *name, mode_t mode) { return hook_mkfifoat(AT_FDCWD, name, mode); }
HOOK(int, __xmknod, int version, const char *name, mode_t mode, dev_t *device) { return hook_mknod(name, mode, *device); }
HOOK(int, __xmknodat, int version, int folder, const char *name, mode_t mode, dev_t *device) {
  return hook_mknodat(folder, name, mode, *device);
}

/* A link has no mode of its own, and chmod would follow it to a real file. */
CHANGES(fchmodat, OLD(folder, name, flags), (at.type == S_IFLNK && (flags & NO_FOLLOW) ? -EOPNOTSUPP : SYS(chmod, at.real, mode)),
        int folder, const char *name, mode_t mode, int flags)
HOOK(int, chmod, const char *name, mode_t mode) { return hook_fchmodat(AT_FDCWD, name, mode, 0); }
HOOK(int, lchmod, const char *name, mode_t mode) { return hook_fchmodat(AT_FDCWD, name, mode, NO_FOLLOW); }
HOOK(int, fchmod, int file, mode_t mode) { return hook_fchmodat(file, NULL, mode, 0); }

CHANGES(fchownat, OLD(folder, name, flags), SYS(fchownat, AT_FDCWD, at.real, user, group, flags),
        int folder, const char *name, uid_t user, gid_t group, int flags)
HOOK(int, chown, const char *name, uid_t user, gid_t group) { return hook_fchownat(AT_FDCWD, name, user, group, 0); }
HOOK(int, lchown, const char *name, uid_t user, gid_t group) { return hook_fchownat(AT_FDCWD, name, user, group, NO_FOLLOW); }
HOOK(int, fchown, int file, uid_t user, gid_t group) { return hook_fchownat(file, NULL, user, group, 0); }

CHANGES(utimensat, OLD(folder, name, flags), SYS(utimensat, AT_FDCWD, at.real, times, flags),
        int folder, const char *name, const struct timespec *times, int flags)
HOOK(int, futimens, int file, const struct timespec *times) { return hook_utimensat(file, NULL, times, 0); }

static int set_times(int folder, const char *name, const struct timeval *times, int flags) {
  struct timespec finer[2];
  for (int i = 0; times && i < 2; i++) finer[i] = (struct timespec){times[i].tv_sec, times[i].tv_usec * 1000};
  return hook_utimensat(folder, name, times ? finer : NULL, flags);
}
HOOK(int, futimesat, int folder, const char *name, const struct timeval *times) { return set_times(folder, name, times, 0); }
HOOK(int, utimes, const char *name, const struct timeval *times) { return set_times(AT_FDCWD, name, times, 0); }
HOOK(int, lutimes, const char *name, const struct timeval *times) { return set_times(AT_FDCWD, name, times, NO_FOLLOW); }
HOOK(int, futimes, int file, const struct timeval *times) { return set_times(file, NULL, times, 0); }
HOOK(int, utime, const char *name, const struct utimbuf *times) {
  return hook_utimes(name, times ? (struct timeval[]){{times->actime, 0}, {times->modtime, 0}} : NULL);
}

#define ATTRIBUTE const char *key, const void *value, size_t size, int flags
CHANGES(setxattr, OLD(AT_FDCWD, name, 0), SYS(setxattr, at.real, key, value, size, flags), const char *name, ATTRIBUTE)
CHANGES(lsetxattr, OLD(AT_FDCWD, name, NO_FOLLOW), SYS(lsetxattr, at.real, key, value, size, flags), const char *name, ATTRIBUTE)
CHANGES(fsetxattr, OLD(file, NULL, 0), SYS(setxattr, at.real, key, value, size, flags), int file, ATTRIBUTE)
CHANGES(removexattr, OLD(AT_FDCWD, name, 0), SYS(removexattr, at.real, key), const char *name, const char *key)
CHANGES(lremovexattr, OLD(AT_FDCWD, name, NO_FOLLOW), SYS(lremovexattr, at.real, key), const char *name, const char *key)
CHANGES(fremovexattr, OLD(file, NULL, 0), SYS(removexattr, at.real, key), int file, const char *key)

HOOK(int, truncate, const char *name, off_t length) { return done(truncate_file(name, length)); }
ALIAS(truncate64, truncate)

HOOK(int, unlinkat, int folder, const char *name, int flags) { return done(remove_entry(folder, name, flags)); }
HOOK(int, unlink, const char *name) { return hook_unlinkat(AT_FDCWD, name, 0); }
HOOK(int, rmdir, const char *name) { return hook_unlinkat(AT_FDCWD, name, AT_REMOVEDIR); }
HOOK(int, remove, const char *name) { return !hook_unlink(name) ? 0 : errno == EISDIR ? hook_rmdir(name) : -1; }

/* The C library's own would open the real /dev/shm, where a name that `open` has made would be missing. */
static const char *in_shared_memory(char *path, const char *name) {
  snprintf(path, PATH_MAX, "/dev/shm/%s", name);
  return path;
}
HOOK(int, shm_open, const char *name, int flags, mode_t mode) {
  char path[PATH_MAX];
  return open_for(NULL, AT_FDCWD, in_shared_memory(path, name), flags | O_NOFOLLOW | O_CLOEXEC, mode);
}
HOOK(int, shm_unlink, const char *name) {
  char path[PATH_MAX];
  return hook_unlink(in_shared_memory(path, name));
}

HOOK(int, renameat2, int from, const char *old, int to, const char *new, unsigned flags) {
  return done(rename_entry(from, old, to, new, flags));
}
HOOK(int, renameat, int from, const char *old, int to, const char *new) { return hook_renameat2(from, old, to, new, 0); }
HOOK(int, rename, const char *old, const char *new) { return hook_renameat(AT_FDCWD, old, AT_FDCWD, new); }

HOOK(int, linkat, int from, const char *old, int to, const char *new, int flags) {
  return done(link_entry(from, old, to, new, flags));
}
HOOK(int, link, const char *old, const char *new) { return hook_linkat(AT_FDCWD, old, AT_FDCWD, new, 0); }

/* The C library's own would make the file without us. `flags` of -1 make a folder. */
static int make_unique(char *name, int suffix, int flags) {
  static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  if (suffix < 0 || strlen(name) < 6u + suffix) return done(-EINVAL);
  char *blank = name + strlen(name) - suffix - 6;
  if (strncmp(blank, "XXXXXX", 6)) return done(-EINVAL);
  for (;;) {
    unsigned char chance[6] = {0};
    if (done(SYS(getrandom, chance, sizeof chance, 0)) < 0) return -1;
    for (int i = 0; i < 6; i++) blank[i] = letters[chance[i] % (sizeof letters - 1)];
    int result = flags < 0 ? hook_mkdir(name, 0700) : open_for(NULL, AT_FDCWD, name, (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL, 0600);
    if (result >= 0 || errno != EEXIST) return result;
  }
}
HOOK(int, mkostemps, char *name, int suffix, int flags) { return make_unique(name, suffix, flags); }
HOOK(int, mkostemp, char *name, int flags) { return make_unique(name, 0, flags); }
HOOK(int, mkstemps, char *name, int suffix) { return make_unique(name, suffix, 0); }
HOOK(int, mkstemp, char *name) { return make_unique(name, 0, 0); }
HOOK(char *, mkdtemp, char *name) { return make_unique(name, 0, -1) ? NULL : name; }
HOOK(FILE *, tmpfile, void) {
  char name[PATH_MAX];
  int file = hook_mkstemp(joined(name, folders()->scratch, "/XXXXXX"));
  return file < 0 || hook_unlink(name) ? NULL : fdopen(file, "w+");
}
ALIAS(mkostemps64, mkostemps) ALIAS(mkostemp64, mkostemp) ALIAS(mkstemps64, mkstemps) ALIAS(mkstemp64, mkstemp)
ALIAS(tmpfile64, tmpfile)
