/* zlib's CRC-32, eight bytes at a time. An exported library cannot depend on zlib itself. */
#include "internal.h"

#include <pthread.h>
#include <string.h>

/* table[k][b] is the remainder of the byte b followed by k zero bytes. */
static uint32_t table[8][256];
static pthread_once_t table_once = PTHREAD_ONCE_INIT;

static void fill_table(void) {
  for (uint32_t byte = 0; byte < 256; byte++) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 64; bit++) {
      crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
      if (bit % 8 == 7) table[bit / 8][byte] = crc;
    }
  }
}

uint32_t twi_crc32(uint32_t crc, const unsigned char *data, size_t size) {
  pthread_once(&table_once, fill_table);
  crc = ~crc;
  for (; size >= 8; data += 8, size -= 8) {
    uint64_t word; /* Both supported architectures are little-endian. */
    memcpy(&word, data, 8);
    word ^= crc;
    crc = 0;
#pragma GCC unroll 8
    for (int k = 0; k < 8; k++) crc ^= table[7 - k][word >> 8 * k & 0xff];
  }
  for (; size > 0; data++, size--) crc = crc >> 8 ^ table[0][(crc ^ *data) & 0xff];
  return ~crc;
}
