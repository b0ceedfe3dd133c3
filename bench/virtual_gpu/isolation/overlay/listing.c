/* The entries of a folder that is in both layers. */
#include "overlay.h"

#include <dirent.h>
#include <glob.h>

enum { MOST_DESCRIPTORS = 1 << 16 };

/* Without . and .. */
int each_real_entry(const char *folder, visitor *visit, void *context) {
  char buffer[4096] __attribute__((aligned(8)));
  long file = SYS(open, folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC), result = 0, size;
  TRY(file);
  while (!result && (result = size = SYS(getdents64, file, buffer, sizeof buffer)) > 0) {
    struct dirent64 *entry;
    for (long offset = result = 0; !result && offset < size; offset += entry->d_reclen) {
      entry = (struct dirent64 *)(buffer + offset);
      if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
        result = visit(entry->d_name, entry->d_ino, entry->d_type, context);
    }
  }
  SYS(close, file);
  return result;
}

typedef struct {
  const place *folder;
  visitor *visit;
  void *context;
} merge;

static bool has(const char *layer, const place *folder, const char *name, struct stat *status) {
  char path[PATH_MAX + NAME_MAX];
  joined(stpcpy(stpcpy(path, layer), folder->path), "/", name);
  return !SYS(lstat, path, status);
}

static int visit_upper(const char *name, ino_t inode, unsigned char type, void *context) {
  const merge *both = context;
  return both->visit(name, inode, type == DT_LNK ? DT_UNKNOWN : type, both->context); /* it may be a stand-in */
}

static int visit_lower(const char *name, ino_t inode, unsigned char type, void *context) {
  const merge *both = context;
  const place *folder = both->folder;
  struct stat status;
  if (folder->upper && has(layer_of(folder->path), folder, name, &status)) return 0;
  if (folder->marked && has(folders()->deleted, folder, name, &status) && !S_ISDIR(status.st_mode)) return 0;
  return both->visit(name, inode, type, both->context);
}

int each_entry(const place *folder, visitor *visit, void *context) {
  char upper[PATH_MAX];
  merge both = {folder, visit, context};
  if (folder->upper) TRY(each_real_entry(joined(upper, layer_of(folder->path), folder->path), visit_upper, &both));
  return folder->lower ? each_real_entry(folder->path, visit_lower, &both) : 0;
}

/* The program holds a real DIR. Where that would list the wrong entries, ours are here, under its descriptor. */
typedef struct {
  size_t count, room, next;
  struct dirent64 *entries;
} listing;

static listing *listings[MOST_DESCRIPTORS];

static listing *listing_of(DIR *stream) { return stream && dirfd(stream) < MOST_DESCRIPTORS ? listings[dirfd(stream)] : NULL; }

static int add_entry(const char *name, ino_t inode, unsigned char type, void *context) {
  listing *list = context;
  if (list->count == list->room) {
    void *more = realloc(list->entries, (2 * list->room + 16) * sizeof *list->entries);
    if (!more) return -ENOMEM;
    list->entries = more;
    list->room = 2 * list->room + 16;
  }
  struct dirent64 *entry = &list->entries[list->count++];
  *entry = (struct dirent64){.d_ino = inode, .d_off = list->count, .d_reclen = sizeof *entry, .d_type = type};
  strcpy(entry->d_name, name);
  return 0;
}

static void forget_listing(int descriptor) {
  if (descriptor < 0 || descriptor >= MOST_DESCRIPTORS || !listings[descriptor]) return;
  free(listings[descriptor]->entries);
  free(listings[descriptor]);
  listings[descriptor] = NULL;
}

static int make_listing(int descriptor) {
  place at;
  forget_listing(descriptor);
  if (find(descriptor, ".", true, &at)) return 0;
  log_listing(&at);
  if (!at.upper && !at.marked) return 0;
  if (descriptor >= MOST_DESCRIPTORS) return -EMFILE;
  listing *list = listings[descriptor] = calloc(1, sizeof *list);
  if (!list) return -ENOMEM;
  TRY(add_entry(".", 1, DT_DIR, list));
  TRY(add_entry("..", 1, DT_DIR, list));
  return each_entry(&at, add_entry, list);
}

HOOK(DIR *, fdopendir, int descriptor) {
  DIR *stream = done(make_listing(descriptor)) ? NULL : REAL(fdopendir)(descriptor);
  if (!stream) forget_listing(descriptor);
  return stream;
}

HOOK(DIR *, opendir, const char *name) {
  place at;
  int flags = O_RDONLY | O_DIRECTORY | O_CLOEXEC | O_NONBLOCK;
  int descriptor = done(prepare_open(AT_FDCWD, name, flags, &at) ?: SYS(open, at.real, flags));
  DIR *stream = descriptor < 0 ? NULL : hook_fdopendir(descriptor);
  if (!stream && descriptor >= 0) SYS(close, descriptor);
  return stream;
}

HOOK(struct dirent64 *, readdir, DIR *stream) {
  listing *list = listing_of(stream);
  if (!list) return REAL(readdir)(stream);
  return list->next < list->count ? &list->entries[list->next++] : NULL;
}
ALIAS(readdir64, readdir)

HOOK(int, readdir_r, DIR *stream, struct dirent64 *entry, struct dirent64 **result) {
  if (!listing_of(stream)) return REAL(readdir_r)(stream, entry, result);
  struct dirent64 *next = hook_readdir(stream);
  *result = next ? memcpy(entry, next, next->d_name - (char *)next + strlen(next->d_name) + 1) : NULL;
  return 0;
}
ALIAS(readdir64_r, readdir_r)

HOOK(void, rewinddir, DIR *stream) {
  REAL(rewinddir)(stream);
  make_listing(dirfd(stream));
}

HOOK(long, telldir, DIR *stream) { return listing_of(stream) ? (long)listing_of(stream)->next : REAL(telldir)(stream); }

HOOK(void, seekdir, DIR *stream, long position) {
  if (listing_of(stream)) listing_of(stream)->next = position;
  else REAL(seekdir)(stream, position);
}

HOOK(int, closedir, DIR *stream) {
  if (stream) forget_listing(dirfd(stream));
  return REAL(closedir)(stream);
}

int hook_stat(const char *, struct stat *) __asm__("stat"), hook_lstat(const char *, struct stat *) __asm__("lstat");

/* The C library's own would list and stat without us. */
HOOK(int, glob, const char *pattern, int flags, void *on_error, glob_t *found) {
  if (!(flags & GLOB_ALTDIRFUNC)) {
    found->gl_opendir = (void *)hook_opendir;
    found->gl_readdir = (void *)hook_readdir;
    found->gl_closedir = (void *)hook_closedir;
    found->gl_stat = hook_stat;
    found->gl_lstat = hook_lstat;
  }
  return REAL(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}
ALIAS(glob64, glob)
