// Reads and writes scattered records of a file. See disk.py for the caller.

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/uio.h>
#include <unistd.h>

// Linux caches a long write in one large block, which then makes each small write to it slow.
#define MAX_WRITE_BYTES 32768

int usable(void) { return 1; }

// How many records from `first` on are neighbours in the file.
static int64_t run_length(const int64_t *rows, int64_t first, int64_t count) {
  int64_t length = 1;
  while (first + length < count && rows[first + length] == rows[first] + length) length++;
  return length;
}

// Reads or writes all of data [bytes] at `offset` in the file. Returns 0 or an errno.
static int move_bytes(int file, char *data, int64_t bytes, int64_t offset, int64_t writing) {
  while (bytes) {
    int64_t write_bytes = bytes < MAX_WRITE_BYTES ? bytes : MAX_WRITE_BYTES;
    ssize_t moved =
        writing ? pwrite(file, data, write_bytes, offset) : pread(file, data, bytes, offset);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) return moved ? errno : EIO;
    data += moved;
    bytes -= moved;
    offset += moved;
  }
  return 0;
}

// Whether the bytes were read without waiting for the disk. If not, the disk is asked for them.
static int read_if_cached(int file, char *data, int64_t bytes, int64_t offset) {
#if defined(RWF_NOWAIT)
  struct iovec target = {.iov_base = data, .iov_len = bytes};
  if (data && preadv2(file, &target, 1, offset, RWF_NOWAIT) == bytes) return 1;
  posix_fadvise(file, offset, bytes, POSIX_FADV_WILLNEED);
#endif
  return 0;
}

// Moves record rows[i] to or from data[i]. `done` is scratch, a byte a row. Returns 0 or an errno.
// All requests go out before the first is waited for, since a disk serves many at once. A write of
// part of a page has to read it too. rows, done: [count]. data: [count, record_bytes].
int transfer(int64_t file, const int64_t *rows, int64_t count, char *data, int64_t record_bytes,
             int64_t writing, char *done) {
  for (int64_t i = 0, length; i < count; i += length) {
    length = run_length(rows, i, count);
    char *target = writing ? NULL : data + i * record_bytes;
    done[i] = read_if_cached(file, target, length * record_bytes, rows[i] * record_bytes);
  }
  for (int64_t i = 0, length; i < count; i += length) {
    length = run_length(rows, i, count);
    if (done[i]) continue;
    int64_t offset = rows[i] * record_bytes;
    int error = move_bytes(file, data + i * record_bytes, length * record_bytes, offset, writing);
    if (error) return error;
  }
  return 0;
}
