/* A large model's weights are pages that were never written. Their zeros become holes, so they take no disk. */
#include "overlay.h"

#include <sys/mman.h>
#include <sys/uio.h>

enum { BLOCK = 8192, MOST_AT_ONCE = 1 << 30, COPY_BUFFER = 1 << 20, HERE = -1 };

static bool starts_with_zeros(const char *data, size_t size) {
  return size >= BLOCK && !*data && !memcmp(data, data + 1, BLOCK - 1);
}

/* False if the zeros have to be written after all. */
static bool make_hole(int file, off_t offset, size_t size) {
  struct stat status;
  if (folders()->only_logs || SYS(fstat, file, &status) || !S_ISREG(status.st_mode)) return false;
  if (SYS(fcntl, file, F_GETFL) & O_APPEND)
    return !SYS(ftruncate, file, status.st_size + size) && (offset != HERE || SYS(lseek, file, 0, SEEK_END) >= 0);
  off_t start = offset == HERE ? SYS(lseek, file, 0, SEEK_CUR) : offset;
  /* Unlike ftruncate, a last byte cannot cut off what another thread has just written further on. */
  if (SYS(pwrite64, file, "", 1, start + size - 1) != 1) return false;
  if (SYS(fallocate, file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, size) && start < status.st_size) return false;
  return offset != HERE || SYS(lseek, file, start + size, SEEK_SET) >= 0;
}

static long write_sparsely(int file, const char *data, size_t size, off_t offset) {
  size_t written = 0;
  while (written < size) {
    bool zeros = starts_with_zeros(data + written, size - written);
    size_t end = written;
    do end = size - end > BLOCK ? end + BLOCK : size;
    while (end < size && end - written < MOST_AT_ONCE && starts_with_zeros(data + end, size - end) == zeros);
    long count = end - written;
    if (!zeros || !make_hole(file, offset == HERE ? HERE : offset + (off_t)written, count))
      count = offset == HERE ? SYS(write, file, data + written, count) : SYS(pwrite64, file, data + written, count, offset + written);
    if (count < 0) return written ? (long)written : count;
    if ((written += count) < end) break;
  }
  return written;
}

/* Files that are really saved are left to the C library. */
static bool is_file(int file) {
  struct stat status;
  return !folders()->only_logs && !SYS(fstat, file, &status) && S_ISREG(status.st_mode);
}

/* One buffer of it. Returns how many bytes. */
long copy_bytes(int from, off_t *offset, int to, size_t most) {
  char *buffer = mmap(NULL, COPY_BUFFER, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (buffer == MAP_FAILED) return -ENOMEM;
  long count = SYS(pread64, from, buffer, most < COPY_BUFFER ? most : COPY_BUFFER, *offset);
  if (count > 0 && (count = write_sparsely(to, buffer, count, HERE)) > 0) *offset += count;
  munmap(buffer, COPY_BUFFER);
  return count;
}

ssize_t __write(int, const void *, size_t) __attribute__((visibility("default"))); /* REAL is not for a signal handler */

HOOK(ssize_t, write, int file, const void *data, size_t size) {
  return size >= BLOCK && is_file(file) ? done(write_sparsely(file, data, size, HERE)) : __write(file, data, size);
}

HOOK(ssize_t, pwrite, int file, const void *data, size_t size, off_t offset) {
  if (size < BLOCK || offset < 0) return REAL(pwrite)(file, data, size, offset);
  return done(write_sparsely(file, data, size, offset));
}
ALIAS(pwrite64, pwrite)

/* C++ streams write their buffer and a tensor together. */
HOOK(ssize_t, writev, int file, const struct iovec *pieces, int count) {
  if (count < 1 || pieces[count - 1].iov_len < BLOCK || !is_file(file)) return REAL(writev)(file, pieces, count);
  long total = 0;
  for (const struct iovec *piece = pieces; piece < pieces + count; piece++) {
    long written = write_sparsely(file, piece->iov_base, piece->iov_len, HERE);
    if (written < 0) return total ?: done(written);
    total += written;
    if ((size_t)written < piece->iov_len) break;
  }
  return total;
}

HOOK(size_t, fwrite, const void *data, size_t size, size_t count, FILE *stream) {
  if (size * count < BLOCK || !is_file(fileno(stream))) return REAL(fwrite)(data, size, count, stream);
  flockfile(stream);
  long written = fflush(stream) ? -1 : done(write_sparsely(fileno(stream), data, size * count, HERE));
  fseeko(stream, SYS(lseek, fileno(stream), 0, SEEK_CUR), SEEK_SET); /* the stream remembers where it was */
  funlockfile(stream);
  return written < 0 ? 0 : written / size;
}
ALIAS(fwrite_unlocked, fwrite)

/* The kernel's own copies would fill the holes. */
HOOK(ssize_t, sendfile, int to, int from, off_t *offset, size_t size) {
  if (!is_file(to) || !is_file(from)) return REAL(sendfile)(to, from, offset, size);
  off_t position = offset ? *offset : SYS(lseek, from, 0, SEEK_CUR);
  long count = copy_bytes(from, &position, to, size);
  if (offset) *offset = position;
  else SYS(lseek, from, position, SEEK_SET);
  return done(count);
}
ALIAS(sendfile64, sendfile)

/* As between two file systems, which every caller is ready for. */
HOOK(ssize_t, copy_file_range, int from, off_t *source, int to, off_t *target, size_t size, unsigned flags) {
  return folders()->only_logs ? REAL(copy_file_range)(from, source, to, target, size, flags) : done(-EXDEV);
}
