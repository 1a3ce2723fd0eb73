/* Check an exported library, and only then load it. files/library.py does the same in Python. */
#include "internal.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#if defined(__x86_64__)
#define THIS_MACHINE EM_X86_64
#else
#define THIS_MACHINE EM_AARCH64
#endif

/* The last bytes of the file. */
struct seal {
  uint64_t archive_offset, archive_size;
  uint32_t crc; /* Of all the bytes before this field that are not in the archive. */
  uint32_t version;
  char magic[8];
};

bool twi_read(int file, void *data, size_t size, int64_t offset) {
  for (size_t done = 0; done < size;) {
    ssize_t got = pread(file, (char *)data + done, size - done, offset + (int64_t)done);
    if (got > 0)
      done += (size_t)got;
    else if (got == 0 || errno != EINTR)
      return false;
  }
  return true;
}

static tw_status refuse(const char *path, const char *reason) {
  return twi_fail(TW_ERROR_FILE, "cannot load %s: %s", path, reason);
}

static bool copy_range(const struct twi_library *library, uint64_t at, uint64_t end,
                       uint32_t *crc) {
  unsigned char chunk[16384];
  while (at < end) {
    size_t size = end - at < sizeof chunk ? end - at : sizeof chunk;
    if (!twi_read(library->file, chunk, size, (int64_t)at)) return false;
    if (pwrite(library->copy, chunk, size, (off_t)at) != (ssize_t)size) return false;
    *crc = twi_crc32(*crc, chunk, size);
    at += size;
  }
  return true;
}

/* Copies all but the archive to a file in memory. So the bytes that were checked are the ones that
 * run, whatever happens to the file afterwards. */
static tw_status copy_checked(const char *path, struct twi_library *library) {
  struct stat status;
  struct seal seal;
  Elf64_Ehdr header;
  if (fstat(library->file, &status) != 0 || !twi_read(library->file, &header, sizeof header, 0) ||
      memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
    return refuse(path, "it is not a shared library; export the model as .so");
  uint64_t size = (uint64_t)status.st_size, body = size - sizeof seal;
  if (!twi_read(library->file, &seal, sizeof seal, (int64_t)body) ||
      memcmp(seal.magic, "TILEWRGT", sizeof seal.magic) != 0)
    return refuse(path, "it is truncated, stripped, or not a model; copy or export it again");
  if (seal.version < 1 || seal.version > TWI_VERSION)
    return twi_fail(TW_ERROR_FILE,
                    "cannot load %s: it has format version %u, but this program reads up to %d; "
                    "build both with the same Tilewright",
                    path, seal.version, TWI_VERSION);
  library->copy = memfd_create("tilewright", MFD_CLOEXEC);
  if (library->copy < 0 || ftruncate(library->copy, status.st_size) != 0)
    return refuse(path, strerror(errno));
  uint32_t crc = 0;
  if (seal.archive_offset > body || seal.archive_size > body - seal.archive_offset ||
      !copy_range(library, 0, seal.archive_offset, &crc) ||
      !copy_range(library, seal.archive_offset + seal.archive_size,
                  body + offsetof(struct seal, crc), &crc) ||
      crc != seal.crc)
    return refuse(path, "it was altered: its checksum does not match; copy or export it again");
  if (header.e_machine != THIS_MACHINE)
    return twi_fail(TW_ERROR_MACHINE,
                    "cannot load %s: it was compiled for another architecture; compile it with "
                    "this machine's -mtriple",
                    path);
  library->crc = crc;
  library->archive_offset = (int64_t)seal.archive_offset;
  return TW_OK;
}

/* A debugger opens libraries by name, so it must not be /proc/self. */
static void name_copy(const struct twi_library *library, char name[64]) {
  char process[24] = "";
  if (readlink("/proc/self", process, sizeof process - 1) < 0) strcpy(process, "self");
  snprintf(name, 64, "/proc/%s/fd/%d", process, library->copy);
}

tw_status twi_library_open(const char *path, struct twi_library *library) {
  *library = (struct twi_library){.copy = -1, .file = open(path, O_RDONLY | O_CLOEXEC)};
  if (library->file < 0) return refuse(path, strerror(errno));
  tw_status status = copy_checked(path, library);
  if (status != TW_OK) return status;
  char name[64];
  name_copy(library, name);
  library->handle = dlopen(name, RTLD_NOW | RTLD_LOCAL);
  if (!library->handle) return refuse(path, dlerror());
  library->tables = dlsym(library->handle, "tw_model_tables");
  if (library->tables) return TW_OK;
  return refuse(path, "it was compiled for CUDA by a release with no C API for that; compile it "
                      "again, or use tw.load_module in Python");
}

void twi_library_close(struct twi_library *library) {
  if (library->file >= 0) close(library->file);
  if (library->handle) {
    dlclose(library->handle);
    /* The pool's library stays loaded. Its descriptor must then stay open, or a later library
     * would get the same name, and dlopen would return this one for it. */
    char name[64];
    name_copy(library, name);
    if (dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return;
  }
  if (library->copy >= 0) close(library->copy);
}
