/* Changes to the upper layer. Each prepare_ function leaves in `real` the path that the caller may change. */
#include "overlay.h"

enum { SMALL_FILE = 1 << 20, NO_REPLACE = 1 };
#define WHOLE INT64_MAX

/* In `layer`, with the real folders' modes. */
static int make_parents(const char *layer, const char *path) {
  char name[PATH_MAX];
  struct stat status;
  char *own = joined(name, layer, path) + strlen(layer);
  *strrchr(own, '/') = 0;
  if (!SYS(stat, name, &status)) return 0;
  joined(name, layer, path);
  for (char *slash = own; (slash = strchr(slash + 1, '/')); *slash = '/') {
    *slash = 0;
    long result = SYS(mkdir, name, 0777);
    if (result != -EEXIST) TRY(result);
    if (!result && !SYS(stat, own, &status)) SYS(chmod, name, (status.st_mode & 07777) | S_IRWXU);
  }
  return 0;
}

static int make_room(place *at) {
  if (at->passed) return 0;
  joined(at->real, layer_of(at->path), at->path);
  return make_parents(layer_of(at->path), at->path);
}

static long copy_file(const char *from, const char *to, const struct stat *status, off_t most) {
  long source = most ? SYS(open, from, O_RDONLY | O_CLOEXEC) : 0;
  TRY(source);
  long copy = SYS(open, to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600), result = copy;
  if (copy >= 0) {
    for (off_t offset = 0; (result = offset < most ? copy_bytes(source, &offset, copy, most - offset) : 0) > 0;) {}
    struct timespec times[] = {status->st_atim, status->st_mtim};
    SYS(fchmod, copy, status->st_mode & 0777);
    SYS(utimensat, copy, NULL, times, 0);
    SYS(close, copy);
  }
  if (most) SYS(close, source);
  return result;
}

/* Gives the upper layer its own version, with at most `most` bytes. If `lazily`, a large file only gets a stand-in. */
static int copy_up(place *at, off_t most, bool lazily) {
  char source[PATH_MAX], draft[PATH_MAX];
  struct stat status;
  if (at->passed) return 0;
  strcpy(source, at->real);
  TRY(make_room(at));
  if (at->upper && (!at->stand_in || lazily)) return 0;
  if (at->type == S_IFDIR) return make_parents(layer_of(at->path), joined(draft, at->path, "/"));
  TRY(SYS(lstat, source, &status));

  long result;
  if (at->type == S_IFLNK) {
    TRY(result = SYS(readlink, source, draft, PATH_MAX - 1));
    draft[result] = 0;
    result = SYS(symlink, draft, at->real);
  } else if (at->type != S_IFREG) {
    result = SYS(mknod, at->real, status.st_mode, status.st_rdev);
  } else if (lazily && status.st_size > SMALL_FILE) {
    result = SYS(symlink, joined(draft, STAND_IN, source), at->real);
  } else { /* under another name first, so that no other process sees half of it */
    sprintf(draft, "%s.%ld", layer_of(at->path), SYS(gettid, 0));
    SYS(unlink, draft);
    result = copy_file(source, draft, &status, most);
    if (!result) result = at->stand_in ? SYS(rename, draft, at->real) : SYS(link, draft, at->real);
    SYS(unlink, draft);
  }
  return result == -EEXIST ? 0 : result; /* another process was first */
}

typedef struct {
  const char *folder;
  bool lazily;
} subtree;

static int copy_tree_up(place *at, bool lazily);

static int copy_child_up(const char *name, ino_t inode, unsigned char type, void *context) {
  const subtree *tree = context;
  char path[PATH_MAX];
  place child;
  joined(stpcpy(path, tree->folder), "/", name);
  TRY(find(AT_FDCWD, path, false, &child));
  return layer_of(path) == layer_of(tree->folder) ? copy_tree_up(&child, tree->lazily) : 0;
}

static int copy_tree_up(place *at, bool lazily) {
  if (at->type == S_IFDIR && !at->passed && (at->lower || !lazily))
    TRY(each_entry(at, copy_child_up, &(subtree){at->path, lazily}));
  return copy_up(at, WHOLE, lazily);
}

static int remove_marks(const char *name, ino_t inode, unsigned char type, void *folder) {
  char path[PATH_MAX];
  joined(stpcpy(path, folder), "/", name);
  if (SYS(unlink, path) != -EISDIR) return 0;
  TRY(each_real_entry(path, remove_marks, path));
  return SYS(rmdir, path);
}

static int hide_lower(const place *at) {
  char mark[PATH_MAX];
  if (!at->lower) return 0;
  TRY(make_parents(folders()->deleted, at->path));
  if (at->marked) TRY(remove_marks(at->path + 1, 0, 0, (char *)folders()->deleted));
  long file = SYS(open, joined(mark, folders()->deleted, at->path), O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  return file < 0 ? file : SYS(close, file);
}

static int refuse_entry(const char *name, ino_t inode, unsigned char type, void *context) { return -ENOTEMPTY; }

static bool holds_a_passed_folder(const place *at) {
  for (const char *const *folder = folders()->passed; *folder; folder++)
    if (within(*folder, at->path)) return true;
  for (const char *const *folder = folders()->special_layers; *folder; folder++)
    if (within(*folder, at->path)) return true;
  return !at->path[1];
}

static bool ends_in_a_dot(const char *name) {
  const char *last = strrchr(name, '/') ? strrchr(name, '/') + 1 : name;
  return !strcmp(last, ".") || !strcmp(last, "..");
}

int prepare_open(int folder, const char *name, int flags, place *at) {
  bool exclusive = (flags & O_CREAT) && (flags & O_EXCL);
  int result = locate(folder, name, !exclusive && !(flags & O_NOFOLLOW), at);
  bool reads = (flags & O_ACCMODE) != O_WRONLY && !(flags & (O_TRUNC | O_EXCL));
  if (reads) log_read(result ?: at->type ? 0 : -ENOENT, at);
  TRY(result);
  /* Our layers lead back to the root, so a program that walks or deletes a tree must not get into them. */
  if (within(at->path, folders()->layers) || layer_holding(at->path)) return -EACCES;
  if (!at->type && (flags & O_CREAT) && name[strlen(name) - 1] == '/') return -EISDIR;
  if (at->passed) return 0;
  if (!at->type) return flags & O_CREAT ? make_room(at) : -ENOENT;
  if (exclusive) return -EEXIST;
  if ((flags & O_PATH) || !(flags & (O_ACCMODE | O_TRUNC))) return 0;
  if (at->type == S_IFREG) return copy_up(at, flags & O_TRUNC ? 0 : WHOLE, false);
  return (flags & O_TMPFILE) == O_TMPFILE ? copy_up(at, 0, false) : 0; /* a pipe or a device has no contents to harm */
}

int prepare_new(int folder, const char *name, place *at) {
  TRY(locate(folder, name, false, at));
  return at->type ? -EEXIST : make_room(at);
}

/* For a change of mode, owner, times or attributes. With no name it is to `folder`, which may be any open file. */
int prepare_change(int folder, const char *name, int flags, place *at) {
  char link[32];
  if (!name || (!*name && (flags & AT_EMPTY_PATH))) name = link_to_descriptor(link, folder), flags = 0;
  TRY(find(folder, name, !(flags & AT_SYMLINK_NOFOLLOW), at));
  return copy_up(at, WHOLE, false);
}

int truncate_file(const char *name, off_t length) {
  place at;
  if (length < 0) return -EINVAL;
  TRY(find(AT_FDCWD, name, true, &at));
  TRY(copy_up(&at, length, false));
  return SYS(truncate, at.real, length);
}

int remove_entry(int folder, const char *name, int flags) {
  place at;
  TRY(find(folder, name, false, &at));
  if ((at.type == S_IFDIR) != !!(flags & AT_REMOVEDIR)) return at.type == S_IFDIR ? -EISDIR : -ENOTDIR;
  if (ends_in_a_dot(name)) return -EINVAL;
  if (at.type == S_IFDIR && name[strlen(name) - 1] == '/') { /* the slash must not have led through a link */
    char bare[PATH_MAX];
    for (char *end = stpcpy(bare, name); end > bare + 1 && end[-1] == '/';) *--end = 0;
    if (bare[1] || *bare != '/') return remove_entry(folder, bare, flags);
  }
  if (holds_a_passed_folder(&at)) return -EBUSY;
  if (at.passed) return SYS(unlinkat, AT_FDCWD, at.path, flags);
  if (at.type == S_IFDIR) TRY(each_entry(&at, refuse_entry, NULL));
  TRY(hide_lower(&at));
  return at.upper ? SYS(unlinkat, AT_FDCWD, joined(at.real, layer_of(at.path), at.path), flags) : 0;
}

/* A stand-in means something only in the layer of this launch. */
static bool takes_stand_ins(const place *at) { return !at->passed && layer_of(at->path) == folders()->files; }

int rename_entry(int old_folder, const char *old, int new_folder, const char *new, unsigned flags) {
  place from, to;
  TRY(find(old_folder, old, false, &from));
  TRY(locate(new_folder, new, false, &to));
  if (ends_in_a_dot(old) || holds_a_passed_folder(&from)) return -EBUSY;
  if (from.type != S_IFDIR && new[strlen(new) - 1] == '/') return -ENOTDIR;
  if (from.passed && to.passed) return SYS(renameat2, AT_FDCWD, from.path, AT_FDCWD, to.path, flags);
  if (flags & ~NO_REPLACE) return -EINVAL; /* as on a file system that cannot exchange two files */
  if (to.type && flags) return -EEXIST;
  if (!strcmp(from.path, to.path)) return 0;
  if (within(to.path, from.path)) return -EINVAL;
  if (to.type && (to.type == S_IFDIR) != (from.type == S_IFDIR)) return to.type == S_IFDIR ? -EISDIR : -ENOTDIR;
  if (to.type == S_IFDIR && !to.passed) TRY(each_entry(&to, refuse_entry, NULL));
  TRY(copy_tree_up(&from, takes_stand_ins(&to)));
  TRY(make_room(&to));
  TRY(SYS(rename, from.real, to.real));
  if (to.type == S_IFDIR) TRY(hide_lower(&to));
  return hide_lower(&from);
}

int link_entry(int old_folder, const char *old, int new_folder, const char *new, int flags) {
  place from, to;
  char link[32];
  if (old && !*old && (flags & AT_EMPTY_PATH)) old = link_to_descriptor(link, old_folder), flags = AT_SYMLINK_FOLLOW;
  TRY(find(old_folder, old, flags & AT_SYMLINK_FOLLOW, &from));
  if (from.type == S_IFDIR) return -EPERM;
  TRY(prepare_new(new_folder, new, &to));
  TRY(copy_up(&from, WHOLE, takes_stand_ins(&to)));
  return SYS(linkat, AT_FDCWD, from.real, AT_FDCWD, to.real, from.passed ? flags & AT_SYMLINK_FOLLOW : 0);
}
