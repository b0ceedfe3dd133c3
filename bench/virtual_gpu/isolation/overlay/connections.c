/* Refuses the TCP connections of compiled clients, whose requests we cannot see. connections.py decides which. */
#include "overlay.h"

#include <netdb.h>

/* The starts of the names of the files that may connect anywhere. */
static const char *const TRUSTED[] = {
    "_socket.",                                                    /* Python's sockets, which connections.py checks */
    "libtorch", "libgloo", "libnccl", "libnvshmem", "libfabric",   /* the ranks talk to each other through these */
    "libuc", "libmpi", "libpmix", "libopen-pal",
    "hf_xet", "hf_transfer", "uv",                                 /* downloads */
    "libnss",                                                      /* names of users and hosts */
    NULL};

static bool is_trusted(void *caller) {
  Dl_info file, python;
  if (!dladdr(caller, &file) || !file.dli_fname) return false;
  void *of_python = dlsym(RTLD_DEFAULT, "Py_Initialize"); /* some builds of Python have their sockets built in */
  if (of_python && dladdr(of_python, &python) && python.dli_fbase == file.dli_fbase) return true;
  for (const char *const *start = TRUSTED; *start; start++)
    if (!strncmp(basename(file.dli_fname), *start, strlen(*start))) return true;
  return false;
}

static bool is_tcp(int descriptor, const struct sockaddr *address) {
  int type = 0;
  socklen_t size = sizeof type;
  if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return false;
  return !getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &size) && type == SOCK_STREAM;
}

/* The answer is read from a pipe, since a program that reaps all its children would take an exit status from us. */
static bool is_allowed(const struct sockaddr *address, socklen_t size) {
  char host[NI_MAXHOST], port[NI_MAXSERV], command[NI_MAXHOST + NI_MAXSERV + 64];
  if (getnameinfo(address, size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV)) return false;
  snprintf(command, sizeof command, "exec \"$VGPU_OVERLAY/../programs/may-connect\" '%s' %s", host, port);
  FILE *answer = popen(command, "re");
  if (!answer) return false;
  char first = 0;
  TEMP_FAILURE_RETRY(read(fileno(answer), &first, 1));
  pclose(answer);
  return first == 'y';
}

/* `caller` is an address in the code that connects. */
bool may_connect(int descriptor, const void *address, unsigned size, void *caller) {
  if (folders()->only_logs || getenv("VGPU_CONNECTIONS_CHECKED") || !is_tcp(descriptor, address)) return true;
  return is_trusted(caller) || is_allowed(address, size);
}
