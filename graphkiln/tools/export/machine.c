/* What the library asks of the machine: its cores, and the loading of code. */

int open(const char *, int, ...);
int close(int);
long read(int, void *, size_t);
long write(int, const void *, size_t);
int snprintf(char *, size_t, const char *, ...);
long long strtoll(const char *, char **, int);
void *dlopen(const char *, int);
void *dlsym(void *, const char *);
int dlclose(void *);

enum { O_RDONLY = 0, RTLD_NOW = 2 };

#ifdef __APPLE__

int mkstemp(char *);
int unlink(const char *);
long sysconf(int);
enum { SC_NPROCESSORS_ONLN = 58, RTLD_LOCAL = 4 };

static int32_t usable_cores(void) { return sysconf(SC_NPROCESSORS_ONLN); }

static void *load_code(int *descriptor) {
    char path[] = "/tmp/graphkiln-XXXXXXXX";
    if ((*descriptor = mkstemp(path)) < 0) return 0;
    int written = write(*descriptor, CODE, sizeof CODE - 1) == sizeof CODE - 1;
    void *library = written ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : 0;
    unlink(path);
    return library;
}

#else

int sched_getaffinity(int, size_t, void *);
int memfd_create(const char *, unsigned);
char *strsep(char **, const char *);
char *strrchr(const char *, int);
enum { MFD_CLOEXEC = 1, RTLD_GLOBAL = 0x100 };

/* Reads as much of a file as fits, as a string. It is empty if the file cannot be read. */
static void read_text(const char *folder, const char *name, char *text, size_t size) {
    char path[1024];
    snprintf(path, sizeof path, "%s%s", folder, name);
    int file = open(path, O_RDONLY);
    long length = file < 0 ? 0 : read(file, text, size - 1);
    text[length > 0 ? length : 0] = 0;
    if (file >= 0) close(file);
}

/* No quota is "max" in version 2 of control groups, and -1 in version 1. */
static int32_t within_quota(int32_t cores, const char *folder) {
    char text[64], *rest;
    read_text(folder, "/cpu.max", text, sizeof text);
    int64_t quota = strtoll(text, &rest, 10), period = strtoll(rest, 0, 10);
    if (!text[0]) {
        read_text(folder, "/cpu.cfs_quota_us", text, sizeof text);
        quota = strtoll(text, 0, 10);
        read_text(folder, "/cpu.cfs_period_us", text, sizeof text);
        period = strtoll(text, 0, 10);
    }
    return quota > 0 && period > 0 && quota / period < cores ? (quota - 1) / period + 1 : cores;
}

/* Each line of `membership` is ID:CONTROLLERS:GROUP. The groups above one limit it too. */
static int32_t within_groups(int32_t cores, const char *membership, const char *mount) {
    char text[4096], folder[1000], *lines = text;
    read_text(membership, "", text, sizeof text);
    for (char *group; (group = strsep(&lines, "\n"));) {
        strsep(&group, ":");
        const char *controllers = strsep(&group, ":");
        for (char *slash = group; slash;) {
            snprintf(folder, sizeof folder, "%s/%s%s", mount, controllers, group);
            cores = within_quota(cores, folder);
            if ((slash = strrchr(group, '/'))) *slash = 0;
        }
    }
    return cores;
}

/* The CPU affinity, within the quotas of the process's control groups. */
static int32_t usable_cores(void) {
    uint64_t mask[64] = {0};
    int32_t cores = sched_getaffinity(0, sizeof mask, mask) != 0;
    for (int word = 0; word < 64; word++) cores += __builtin_popcountll(mask[word]);
    return within_groups(cores, "/proc/self/cgroup", "/sys/fs/cgroup");
}

/* The dynamic loader knows a library by its path, so the descriptor must stay open with it. */
static void *load_code(int *descriptor) {
    char path[32];
    if ((*descriptor = memfd_create("graphkiln", MFD_CLOEXEC)) < 0) return 0;
    if (write(*descriptor, CODE, sizeof CODE - 1) != sizeof CODE - 1) return 0;
    snprintf(path, sizeof path, "/proc/self/fd/%d", *descriptor);
    void *libm = dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
    void *library = dlopen(path, RTLD_NOW);
    if (libm) dlclose(libm); /* It stays for as long as the code that was bound to it. */
    return library;
}

#endif
