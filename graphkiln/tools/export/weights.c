/* Loading the weights, and checking each block against the hash that the library holds for it. */

long pread(int, void *, size_t, int64_t);
int64_t lseek(int, int64_t, int);
void *mmap(void *, size_t, int, int, int, int64_t);
int munmap(void *, size_t);
int mprotect(void *, size_t, int);
int memcmp(const void *, const void *, size_t);

enum { SEEK_END = 2, PROT_READ = 1, PROT_WRITE = 2, MAP_PRIVATE = 2 };
#ifdef __APPLE__
enum { MAP_ANONYMOUS = 0x1000 };
#else
enum { MAP_ANONYMOUS = 0x20 };
#endif

#define MOST_READERS 8 /* Enough to use up the memory's bandwidth. */

static const char OUT_OF_MEMORY[] = "There is not enough memory.";

typedef struct {
    char *data;
    char *mapping;
    size_t mapped_bytes;
} Weights;

/* XXH64 with the seed 0, by its specification. The library is linked against nothing but libc. */

static const uint64_t PRIME_1 = 0x9E3779B185EBCA87, PRIME_2 = 0xC2B2AE3D27D4EB4F,
                      PRIME_3 = 0x165667B19E3779F9, PRIME_4 = 0x85EBCA77C2B2AE63,
                      PRIME_5 = 0x27D4EB2F165667C5;

static uint64_t rotate(uint64_t word, int bits) { return word << bits | word >> (64 - bits); }

static uint64_t absorb(uint64_t lane, uint64_t word) {
    return rotate(lane + word * PRIME_2, 31) * PRIME_1;
}

static uint64_t hash_stripes(const uint64_t *words, int64_t stripes) {
    uint64_t lanes[4] = {PRIME_1 + PRIME_2, PRIME_2, 0, -PRIME_1};
    for (; stripes--; words += 4)
        for (int n = 0; n < 4; n++) lanes[n] = absorb(lanes[n], words[n]);
    uint64_t hash =
        rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (int n = 0; n < 4; n++) hash = (hash ^ absorb(0, lanes[n])) * PRIME_1 + PRIME_4;
    return hash;
}

/* `data` is aligned to 8 bytes. */
static uint64_t hash_block(const char *data, int64_t bytes) {
    uint64_t hash = (bytes < 32 ? PRIME_5 : hash_stripes((uint64_t *)data, bytes / 32)) + bytes;
    const char *next = data + bytes / 32 * 32, *end = data + bytes;
    for (; end - next >= 8; next += 8)
        hash = rotate(hash ^ absorb(0, *(uint64_t *)next), 27) * PRIME_1 + PRIME_4;
    for (; end - next >= 4; next += 4)
        hash = rotate(hash ^ *(uint32_t *)next * PRIME_1, 23) * PRIME_2 + PRIME_3;
    for (; next < end; next++) hash = rotate(hash ^ (uint8_t)*next * PRIME_5, 11) * PRIME_1;
    hash = (hash ^ hash >> 33) * PRIME_2;
    hash = (hash ^ hash >> 29) * PRIME_3;
    return hash ^ hash >> 32;
}

static int read_at(int file, char *place, int64_t bytes, int64_t offset) {
    for (long count; bytes > 0; place += count, offset += count, bytes -= count)
        if ((count = pread(file, place, bytes, offset)) <= 0) return 0;
    return 1;
}

typedef struct {
    char *data;
    int file; /* Negative if the data is there already. */
    int32_t *damaged;
} Reading;

static void take_block(const void *arguments, int64_t block, int32_t thread) {
    const Reading *reading = arguments;
    int64_t start = block * BLOCK_BYTES, left = WEIGHTS_BYTES - start;
    int64_t bytes = left < BLOCK_BYTES ? left : BLOCK_BYTES;
    char *place = reading->data + start;
    int present = reading->file < 0 || read_at(reading->file, place, bytes, WEIGHTS_OFFSET + start);
    if (!present || hash_block(place, bytes) != BLOCK_HASHES[block])
        __atomic_store_n(reading->damaged, 1, __ATOMIC_RELAXED);
}

static const char *take_blocks(char *data, int file, int32_t cores) {
    int32_t damaged = 0, threads = cores < MOST_READERS ? cores : MOST_READERS;
    kiln_context *context = kiln_context_open(threads, cores, 0, 0);
    if (!context) return OUT_OF_MEMORY;
    kiln_parallel_for(context, take_block, &(Reading){data, file, &damaged}, COUNT(BLOCK_HASHES));
    kiln_context_close(context);
    return damaged ? "The weights file is damaged: it fails its checksum." : 0;
}

static int own_mapping(Weights *weights, size_t bytes, int access, int file) {
    char *mapping = mmap(0, bytes, access, MAP_PRIVATE | (file < 0 ? MAP_ANONYMOUS : 0), file, 0);
    if (mapping == (char *)-1) return 0;
    *weights = (Weights){0, mapping, bytes};
    return 1;
}

static const char *map_weights(Weights *weights, int file, int32_t cores) {
    if (!own_mapping(weights, WEIGHTS_OFFSET + WEIGHTS_BYTES, PROT_READ, file))
        return "The weights file cannot be mapped into memory.";
    weights->data = weights->mapping + WEIGHTS_OFFSET;
    return take_blocks(weights->data, -1, cores);
}

/* Pages that are never written cost nothing, so there is room to align, and a margin. */
static const char *read_weights(Weights *weights, int file, int32_t cores) {
    if (!own_mapping(weights, WEIGHTS_BYTES + 2 * HUGE_PAGE, PROT_READ | PROT_WRITE, -1))
        return OUT_OF_MEMORY;
    weights->data = weights->mapping + HUGE_PAGE - (size_t)weights->mapping % HUGE_PAGE;
    madvise(weights->data, WEIGHTS_BYTES / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
    const char *error = take_blocks(weights->data, file, cores);
    mprotect(weights->data, WEIGHTS_BYTES, PROT_READ);
    return error;
}

static int is_own_file(int file) {
    char signature[sizeof WEIGHTS_SIGNATURE - 1];
    return lseek(file, 0, SEEK_END) == WEIGHTS_OFFSET + WEIGHTS_BYTES &&
           read_at(file, signature, sizeof signature, 0) &&
           !memcmp(signature, WEIGHTS_SIGNATURE, sizeof signature);
}

/* Even after a failure, the weights are to be freed. */
static const char *load_weights(Weights *weights, const char *path, int mapped, int32_t cores) {
    int file = open(path, O_RDONLY);
    if (file < 0) return "The weights file cannot be opened.";
    const char *error = "The weights file is truncated, or was not exported with this library.";
    if (is_own_file(file)) error = (mapped ? map_weights : read_weights)(weights, file, cores);
    close(file);
    return error;
}

static void free_weights(Weights *weights) {
    if (weights->mapping) munmap(weights->mapping, weights->mapped_bytes);
}
