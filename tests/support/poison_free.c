/* Preloaded over glibc, this makes any use of a large freed block crash at once, and not later. */
#include <stddef.h>
#include <sys/mman.h>

#define LARGE 32768
#define PAGE 4096
/* The low bits of the size that glibc keeps before each block. */
#define IS_MAPPED 2
#define FLAGS 7

extern void *__libc_malloc(size_t);
extern void __libc_free(void *);

void *malloc(size_t size) {
    if (size < LARGE) return __libc_malloc(size);
    size_t length = (size + 2 * sizeof(size_t) + PAGE - 1) / PAGE * PAGE;
    size_t *header = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (header == MAP_FAILED) return NULL;
    header[1] = length | IS_MAPPED;
    return header + 2;
}

void free(void *block) {
    size_t *header = (size_t *)block - 2;
    if (!block || !(header[1] & IS_MAPPED)) {
        __libc_free(block);
        return;
    }
    mmap((char *)header - header[0], header[0] + (header[1] & ~(size_t)FLAGS), PROT_NONE,
         MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE, -1, 0);
}
