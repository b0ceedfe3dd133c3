/* Statically linked programs and Go programs call the kernel themselves, so only the kernel can hold them back. */
#include "overlay.h"

#include <elf.h>

/* These download packages and start the user's Python. The last only starts if W&B is used, which is disabled. */
static const char *const TRUSTED[] = {"uv", "uvx", "pixi", "micromamba", "ldconfig", "ldconfig.real", "wandb-core", NULL};

static bool calls_the_kernel_itself(const char *path) {
  static const char GO_NOTE[] = "\4\0\0\0Go\0";
  union {
    Elf64_Ehdr header;
    char bytes[4096];
  } start = {0};
  long file = SYS(open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return false;
  SYS(read, file, &start, sizeof start);
  SYS(close, file);
  if (memcmp(start.bytes, ELFMAG, SELFMAG) || start.header.e_ident[EI_CLASS] != ELFCLASS64) return false;
  if (start.header.e_phoff > sizeof start) return false;
  if (start.header.e_phoff + start.header.e_phnum * sizeof(Elf64_Phdr) > sizeof start) return false;
  if (memmem(start.bytes, sizeof start, GO_NOTE, sizeof GO_NOTE)) return true;
  const Elf64_Phdr *segments = (const void *)(start.bytes + start.header.e_phoff);
  for (int i = 0; i < start.header.e_phnum; i++)
    if (segments[i].p_type == PT_INTERP) return false;
  return strncmp(basename(path), "ld-", 3); /* the loader, which ldd runs, has no loader either */
}

/* The file that the C library will find on PATH, or else `name`. */
static const char *on_path(const char *name, char *found) {
  for (const char *folder = value_in(environ, "PATH") ?: "/bin:/usr/bin", *end; *folder; folder = end + !!*end) {
    end = strchrnul(folder, ':');
    if (end - folder + strlen(name) + 2 > PATH_MAX) continue;
    char *last = mempcpy(found, folder, end - folder);
    strcpy(end > folder ? stpcpy(last, "/") : last, name);
    if (!SYS(access, found, X_OK)) return found;
  }
  return name;
}

static void say(const char *name, const char *text) {
  char line[PATH_MAX + 512];
  SYS(write, 2, line, stpcpy(stpcpy(line, name), text) - line);
}

way_to_start how_to_start(const char *name, bool searched, char *const *environment) {
  char found[PATH_MAX];
  if (!name || folders()->only_logs) return AS_USUAL;
  const char *path = searched && !strchr(name, '/') ? on_path(name, found) : name;
  if (SYS(access, path, X_OK) || !calls_the_kernel_itself(path)) return AS_USUAL;
  for (const char *const *trusted = TRUSTED; *trusted; trusted++)
    if (!strcmp(basename(path), *trusted)) return AS_USUAL;
  if (!kernel_forbids_writes()) {
    say(path, " is blocked. It is a static or a Go program, and keeping one from changing your files needs Landlock, "
              "as in Linux 6.2 and later. Run it beforehand, or measure with write_files=true.\n");
    return NOT_AT_ALL;
  }
  if (value_in(environment, CONNECTIONS_CHECKED) || strchr(value_in(environment, "VGPU_ALLOWED_HOSTS") ?: "", '*'))
    return AS_USUAL;
  say(path, " runs without connections, since those of a static or a Go program cannot be checked. "
            "To allow them, export VGPU_ALLOWED_HOSTS='*'.\n");
  return WITHOUT_SOCKETS;
}
