// Reads and writes scattered records of a file. See disk.py for the caller.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/uio.h>
#include <unistd.h>

// Linux caches a long write in one large block, which then makes each small write to it slow.
#define PIECE 32768

int usable(void) { return 1; }

// How many records from `first` on are neighbours in the file.
static int64_t run_length(const int64_t *rows, int64_t first, int64_t count) {
  int64_t length = 1;
  while (first + length < count && rows[first + length] == rows[first] + length) length++;
  return length;
}

static int move(int file, char *data, int64_t bytes, int64_t offset, int64_t writing) {
  while (bytes) {
    ssize_t moved = writing ? pwrite(file, data, bytes < PIECE ? bytes : PIECE, offset)
                            : pread(file, data, bytes, offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return moved ? errno : EIO;
    data += moved, bytes -= moved, offset += moved;
  }
  return 0;
}

// Whether the bytes were read without waiting for the disk. If not, the disk is asked for them.
static int read_if_cached(int file, char *data, int64_t bytes, int64_t offset) {
#if defined(RWF_NOWAIT)
  if (data && preadv2(file, &(struct iovec){data, bytes}, 1, offset, RWF_NOWAIT) == bytes) return 1;
  posix_fadvise(file, offset, bytes, POSIX_FADV_WILLNEED);
#endif
  return 0;
}

// Moves record rows[i] to or from data[i]. `done` is scratch, a byte a row. Returns 0 or an errno.
// All requests go out before the first is waited for, since a disk serves many at once. A write of
// part of a page has to read it too.
int transfer(int64_t file, const int64_t *rows, int64_t count, char *data, int64_t size,
             int64_t writing, char *done) {
  for (int64_t i = 0, length; i < count; i += length) {
    length = run_length(rows, i, count);
    done[i] = read_if_cached(file, writing ? 0 : data + i * size, length * size, rows[i] * size);
  }
  for (int64_t i = 0, length; i < count; i += length) {
    length = run_length(rows, i, count);
    int error = done[i] ? 0 : move(file, data + i * size, length * size, rows[i] * size, writing);
    if (error) return error;
  }
  return 0;
}
