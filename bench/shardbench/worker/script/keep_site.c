/* Shell scripts often replace PYTHONPATH. This is loaded into every process of a command, and puts the observer back. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void keep_site(void) {
  const char *site = getenv("SHARDBENCH_SITE"), *path = getenv("PYTHONPATH");
  char *both;
  if (!site || (path && !strncmp(path, site, strlen(site)))) return;
  if (asprintf(&both, "%s%s%s", site, path && *path ? ":" : "", path ? path : "") < 0) return;
  setenv("PYTHONPATH", both, 1);
  free(both);
}
