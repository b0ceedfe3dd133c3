/* Starting programs and loading libraries: those that the command has just written, and always with us preloaded. */
#include "overlay.h"

#include <stdarg.h>

/* The name that the kernel needs. It stays as given if it can, since a script and a virtual environment go by it. */
static const char *for_kernel(const char *name, bool searched, place *at) {
  if (!name || (searched && !strchr(name, '/'))) return name;
  return !log_read(find(AT_FDCWD, name, true, at), at) && at->diverted ? at->real : name;
}

static __attribute__((noinline)) const char *library_name(const char *name) {
  static __thread char real[PATH_MAX];
  place at;
  return for_kernel(name, true, &at) == name ? name : strcpy(real, at.real);
}

/* This must compile to a jump: dlopen searches the run path of the library that its return address is in. */
HOOK(void *, dlopen, const char *name, int flags) { return REAL(dlopen)(library_name(name), flags); }

static size_t count_of(char *const *list) {
  size_t count = 0;
  while (list && list[count]) count++;
  return count;
}

static size_t room_for(char *const *environment) {
  return strlen(value_in(environment, "LD_PRELOAD") ?: "") + strlen(value_in(environment, "LD_LIBRARY_PATH") ?: "") + 4 * PATH_MAX;
}

/* Writes the variable at `text`, and returns where the next may go. */
static char *set(char **environment, char *text, const char *name, const char *item, bool is_list) {
  const char *old = value_in(environment, name);
  if (old && (is_list ? !!strstr(old, item) : !strcmp(old, item))) return text;
  char **slot = environment;
  while (*slot && *slot + strlen(name) + 1 != old) slot++;
  if (!*slot) slot[1] = NULL;
  *slot = text;
  text = stpcpy(stpcpy(text, name), "=");
  if (is_list && old && *old) text = stpcpy(stpcpy(text, old), ":");
  return stpcpy(text, item) + 1;
}

/* Scripts set LD_PRELOAD and LD_LIBRARY_PATH for their own ends, and programs start others with no variables at all. */
static char **guarded(char *const *given, char **environment, char *text) {
  char library[PATH_MAX], *preload = strcpy(library, folders()->library);
  size_t count = count_of(given);
  if (count) memcpy(environment, given, count * sizeof *given);
  environment[count] = NULL;
  if (strchr(library, ' ')) { /* as in files.py */
    preload = strrchr(library, '/');
    *preload++ = 0;
    text = set(environment, text, "LD_LIBRARY_PATH", library, true);
  }
  text = set(environment, text, "LD_PRELOAD", preload, true);
  text = set(environment, text, RESTRICTED, folders()->layers, false);
  set(environment, text, "VGPU_OVERLAY", folders()->layers, false);
  return environment;
}
#define GUARDED(given) guarded(given, alloca((count_of(given) + 5) * sizeof(char *)), alloca(room_for(given)))

HOOK(int, execve, const char *name, char *const *arguments, char *const *environment) {
  place at;
  char **variables = GUARDED(environment);
  const char *real = for_kernel(name, false, &at);
  return may_start(real, false, variables) ? done(SYS(execve, real, arguments, variables)) : done(-EPERM);
}
HOOK(int, execvpe, const char *name, char *const *arguments, char *const *environment) {
  place at;
  char **variables = GUARDED(environment);
  const char *real = for_kernel(name, true, &at);
  return may_start(real, true, variables) ? REAL(execvpe)(real, arguments, variables) : done(-EPERM);
}
HOOK(int, fexecve, int file, char *const *arguments, char *const *environment) {
  char link[PATH_MAX], **variables = GUARDED(environment);
  return may_start(link_to_descriptor(link, file), false, variables) ? REAL(fexecve)(file, arguments, variables) : done(-EPERM);
}
HOOK(int, execv, const char *name, char *const *arguments) { return hook_execve(name, arguments, environ); }
HOOK(int, execvp, const char *name, char *const *arguments) { return hook_execvpe(name, arguments, environ); }

#define LISTS_ARGUMENTS(function, start, environment)          \
  HOOK(int, function, const char *name, char *first, ...) {    \
    va_list list;                                              \
    size_t count = 1;                                          \
    va_start(list, first);                                     \
    for (char *next = first; next; count++) next = va_arg(list, char *); \
    va_end(list);                                              \
    char *arguments[count];                                    \
    arguments[0] = first;                                      \
    va_start(list, first);                                     \
    for (size_t i = 1; i < count; i++) arguments[i] = va_arg(list, char *); \
    char *const *variables = environment;                      \
    va_end(list);                                              \
    return start(name, arguments, variables);                  \
  }
LISTS_ARGUMENTS(execl, hook_execve, environ)
LISTS_ARGUMENTS(execlp, hook_execvpe, environ)
LISTS_ARGUMENTS(execle, hook_execve, va_arg(list, char *const *))

#define SPAWNS(function, searched)                                                              \
  HOOK(int, function, pid_t *child, const char *name, const void *actions, const void *options, \
       char *const *arguments, char *const *environment) {                                      \
    place at;                                                                                   \
    char **variables = GUARDED(environment);                                                    \
    const char *real = for_kernel(name, searched, &at);                                         \
    if (!may_start(real, searched, variables)) return EPERM;                                    \
    return REAL(function)(child, real, actions, options, arguments, variables);                 \
  }
SPAWNS(posix_spawn, false)
SPAWNS(posix_spawnp, true)

/* These two start a shell with the process's own variables, and without the functions above. */
static void guard_own_variables(void) {
  size_t room = room_for(environ);
  char *text = memset(alloca(room), 0, room), **variables = alloca((count_of(environ) + 5) * sizeof(char *));
  guarded(environ, variables, text);
  for (; *text; text += strlen(text) + 1) putenv(strdup(text));
}
HOOK(int, system, const char *command) { return guard_own_variables(), REAL(system)(command); }
HOOK(FILE *, popen, const char *command, const char *mode) { return guard_own_variables(), REAL(popen)(command, mode); }
