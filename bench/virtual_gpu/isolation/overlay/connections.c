/* Keeps compiled clients, whose requests we cannot see, from servers that are not the command's. connections.py decides. */
#include "overlay.h"

#include <netdb.h>
#include <sys/un.h>

/* The starts of the names of the files that may connect anywhere. */
static const char *const TRUSTED[] = {
    "libtorch", "libgloo", "libnccl", "libnvshmem", "libfabric",   /* the ranks talk to each other through these */
    "libuc", "libmpi", "libpmix", "libopen-pal",
    "hf_xet", "hf_transfer", "uv",                                 /* downloads */
    "libcuda", "libnvidia",                                        /* the driver's daemons */
    "libnss",                                                      /* names of users and hosts */
    NULL};

static bool is_trusted(void *caller) {
  Dl_info file;
  if (!dladdr(caller, &file) || !file.dli_fname) return false;
  for (const char *const *start = TRUSTED; *start; start++)
    if (!strncmp(basename(file.dli_fname), *start, strlen(*start))) return true;
  return false;
}

/* connections.py checks the hosts that Python's sockets reach. Some builds of Python have them built in. */
static bool is_pythons(void *caller) {
  Dl_info file, python;
  if (!dladdr(caller, &file) || !file.dli_fname) return false;
  void *of_python = dlsym(RTLD_DEFAULT, "Py_Initialize");
  if (of_python && dladdr(of_python, &python) && python.dli_fbase == file.dli_fbase) return true;
  return !strncmp(basename(file.dli_fname), "_socket.", strlen("_socket."));
}

static bool is_checked(void) { return !folders()->only_logs && !getenv(CONNECTIONS_CHECKED); }

/* The answer is read from a pipe, since a program that reaps all its children would take an exit status from us. */
static bool ask(const char *protocol, const char *server, const char *port) {
  char command[4 * PATH_MAX + 128];
  char *end = command + sprintf(command, "exec \"$VGPU_OVERLAY/../programs/may-connect\" %s '", protocol);
  for (; *server; server++) end = *server == '\'' ? stpcpy(end, "'\\''") : mempcpy(end, server, 1);
  sprintf(end, "' %s", port);
  FILE *answer = popen(command, "re");
  if (!answer) return false;
  char first = 0;
  TEMP_FAILURE_RETRY(read(fileno(answer), &first, 1));
  pclose(answer);
  return first == 'y';
}

static int type_of(int descriptor) {
  int type = 0;
  getsockopt(descriptor, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
  return type;
}

static bool is_internet(const struct sockaddr *address) {
  return address && (address->sa_family == AF_INET || address->sa_family == AF_INET6);
}

static bool may_reach_host(int type, const struct sockaddr *address, socklen_t size, void *caller) {
  char host[NI_MAXHOST], port[NI_MAXSERV];
  if (!is_checked() || (type != SOCK_STREAM && type != SOCK_DGRAM) || is_pythons(caller) || is_trusted(caller)) return true;
  if (getnameinfo(address, size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV)) return false;
  return ask(type == SOCK_STREAM ? "tcp" : "udp", host, port);
}

/* The command's own sockets are files that it has made, so they are in an upper layer or a writable folder. */
static bool may_reach_file(const place *at, void *caller) {
  if (!is_checked() || !at->type || at->upper || at->passed) return true;
  return is_trusted(caller) || ask("unix", at->path, "0");
}

/* An abstract socket has a name and no file, so the command's own are each marked by a file in the overlay. */
static bool may_use_abstract(const char *name, size_t length, void *caller) {
  char mark[PATH_MAX], shown[sizeof(struct sockaddr_un)] = "@";
  if (!is_checked()) return true;
  char *end = stpcpy(stpcpy(mark, folders()->layers), "/socket-");
  for (size_t i = 0; i < length; i++) end += sprintf(end, "%02x", (unsigned char)name[i]);
  if (!caller) return SYS(mknod, mark, S_IFREG | 0600), true;
  memcpy(shown + 1, name, length);
  return !SYS(access, mark, F_OK) || is_trusted(caller) || ask("unix", shown, "0");
}

/* A unix socket is a file too. Returns the length of the address to use, which `moved` holds if it is another.
   `caller` is an address in the code that connects, or NULL if the socket is being made. */
static int socket_address(const struct sockaddr **address, unsigned size, void *caller, struct sockaddr_un *moved) {
  place at;
  const struct sockaddr_un *given = (const void *)*address;
  char name[sizeof moved->sun_path + 1] = {0};
  if (!given || size <= sizeof(sa_family_t) || size > sizeof *moved) return size;
  if (given->sun_family != AF_UNIX) return size;
  if (!*given->sun_path) return may_use_abstract(given->sun_path + 1, size - sizeof(sa_family_t) - 1, caller) ? (int)size : -EACCES;
  memcpy(name, given->sun_path, size - sizeof(sa_family_t));
  int result = caller ? find(AT_FDCWD, name, true, &at) : prepare_new(AT_FDCWD, name, &at);
  if (result) return result == -EEXIST ? -EADDRINUSE : result;
  if (caller && !may_reach_file(&at, caller)) return -EACCES;
  if (!at.diverted && (at.passed || caller)) return size;
  if (strlen(at.real) >= sizeof moved->sun_path) return -ENAMETOOLONG;
  *moved = (struct sockaddr_un){.sun_family = AF_UNIX};
  strcpy(moved->sun_path, at.real);
  *address = (const void *)moved;
  return sizeof *moved;
}

/* The same for one datagram. A length of 0 means that it is dropped, as any UDP datagram may be. A client that logs
   sends many to one server, so a refusal is remembered. */
static int datagram_address(int socket, const struct sockaddr **address, unsigned size, void *caller, struct sockaddr_un *moved) {
  static __thread struct sockaddr_in6 refused;
  if (!is_internet(*address)) return done(socket_address(address, size, caller, moved));
  size_t compared = size < sizeof refused ? size : sizeof refused;
  if (memcmp(&refused, *address, compared) && may_reach_host(type_of(socket), *address, size, caller)) return size;
  memcpy(&refused, *address, compared);
  return 0;
}

HOOK(int, bind, int socket, const struct sockaddr *address, unsigned size) {
  struct sockaddr_un moved;
  int length = done(socket_address(&address, size, NULL, &moved));
  return length < 0 ? -1 : REAL(bind)(socket, address, length);
}

/* Programs connect a UDP socket to learn their own address, so that succeeds, and only sending fails. */
HOOK(int, connect, int socket, const struct sockaddr *address, unsigned size) {
  struct sockaddr_un moved;
  void *caller = __builtin_return_address(0);
  if (is_internet(address) && !may_reach_host(type_of(socket), address, size, caller)) {
    if (type_of(socket) == SOCK_STREAM) return done(-EACCES);
    return REAL(connect)(socket, address, size) ?: shutdown(socket, SHUT_WR);
  }
  int length = done(socket_address(&address, size, caller, &moved));
  return length < 0 ? -1 : REAL(connect)(socket, address, length);
}

HOOK(ssize_t, sendto, int socket, const void *data, size_t count, int flags, const struct sockaddr *address, unsigned size) {
  struct sockaddr_un moved;
  if (!address || !size) return REAL(sendto)(socket, data, count, flags, address, size);
  int length = datagram_address(socket, &address, size, __builtin_return_address(0), &moved);
  return length < 0 ? -1 : length ? REAL(sendto)(socket, data, count, flags, address, length) : (ssize_t)count;
}

HOOK(ssize_t, sendmsg, int socket, const struct msghdr *given, int flags) {
  struct sockaddr_un moved;
  if (!given || !given->msg_name || !given->msg_namelen) return REAL(sendmsg)(socket, given, flags);
  struct msghdr message = *given;
  const struct sockaddr *address = given->msg_name;
  int length = datagram_address(socket, &address, given->msg_namelen, __builtin_return_address(0), &moved);
  if (length < 0) return -1;
  message.msg_name = (void *)address, message.msg_namelen = length;
  if (length) return REAL(sendmsg)(socket, &message, flags);
  ssize_t count = 0;
  for (size_t i = 0; i < given->msg_iovlen; i++) count += given->msg_iov[i].iov_len;
  return count;
}
