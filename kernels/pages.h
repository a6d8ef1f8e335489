// Hints about memory pages. None of them changes what a program sees.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

namespace shardstate {

constexpr int64_t kHugePageBytes = 2 << 20;

#ifdef __linux__

inline int64_t page_bytes() {
  static const int64_t nbytes = sysconf(_SC_PAGESIZE);
  return nbytes;
}

// A new tensor has no pages until it is written.
inline bool is_untouched(char* page) {
  unsigned char resident = 1;
  mincore(page, 1, &resident);
  return !(resident & 1);
}

// Prepare memory that is about to be overwritten: one call that maps all its pages is cheaper than
// a fault on each.
inline void prefault(char* data, int64_t nbytes) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack.
  if (nbytes < 16 * page_bytes()) return;
  char* const first = data + -uintptr_t(data) % page_bytes();
  if (is_untouched(first)) madvise(first, data + nbytes - first, kPopulateWrite);
}

// Memory that will be filled whole gets its pages twice as fast if they are huge ones.
inline void prefer_huge_pages(char* data, int64_t nbytes) {
  const int64_t to_huge = -uintptr_t(data) % kHugePageBytes;
  if (to_huge + kHugePageBytes > nbytes || !is_untouched(data + to_huge)) return;
  // Advice for only the middle would cut the mapping in three, and a process has a limit on those.
  const int64_t before = uintptr_t(data) % page_bytes();
  madvise(data - before, before + nbytes, MADV_HUGEPAGE);
}

#else

inline void prefault(char*, int64_t) {}
inline void prefer_huge_pages(char*, int64_t) {}

#endif

}  // namespace shardstate
