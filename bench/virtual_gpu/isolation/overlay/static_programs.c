/* Refuses to start statically linked programs and Go programs. They call the kernel themselves, so they would miss the
   command's changes to its files, and could connect anywhere. */
#include "overlay.h"

#include <elf.h>

#define ALLOWED_PROGRAMS "VGPU_ALLOWED_PROGRAMS"

/* Those that prepare an environment or list its libraries, and W&B's, which is disabled. */
static const char TRUSTED[] = "uv,uvx,pixi,micromamba,ldconfig,ldconfig.real,wandb-core";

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

static bool is_listed(const char *name, const char *list) {
  for (const char *end; list && *list; list = end + !!*end) {
    end = strchrnul(list += strspn(list, " "), ',');
    if ((size_t)(end - list) == strlen(name) && !strncmp(list, name, end - list)) return true;
  }
  return false;
}

static void report_refusal(const char *name, char *const *environment) {
  char line[2 * PATH_MAX + 512];
  char *end = stpcpy(stpcpy(line, name), " is blocked. It is a static or a Go program, so its files and connections cannot be "
                                         "redirected. To run it anyway, export " ALLOWED_PROGRAMS "=");
  SYS(write, 2, line, stpcpy(stpcpy(end, name), "\n") - line);
  long log = SYS(open, value_in(environment, "VGPU_SERVICES_LOG") ?: "", O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (log < 0) return;
  SYS(write, log, line, stpcpy(stpcpy(line, name), " (a static or Go program that " ALLOWED_PROGRAMS " does not name)\n") - line);
  SYS(close, log);
}

bool may_start(const char *name, bool searched, char *const *environment) {
  char found[PATH_MAX];
  if (!name || folders()->only_logs) return true;
  const char *path = searched && !strchr(name, '/') ? on_path(name, found) : name;
  if (SYS(access, path, X_OK) || !calls_the_kernel_itself(path)) return true;
  const char *program = basename(path);
  if (is_listed(program, TRUSTED) || is_listed(program, value_in(environment, ALLOWED_PROGRAMS))) return true;
  if (value_in(environment, CONNECTIONS_CHECKED) && kernel_forbids_writes()) return true;
  report_refusal(program, environment);
  return false;
}
