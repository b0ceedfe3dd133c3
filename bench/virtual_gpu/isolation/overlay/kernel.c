/* For code that calls the kernel itself, and so gets past our functions. */
#include "overlay.h"

#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>

/* Landlock's numbers, from linux/landlock.h, which older machines lack. */
enum { SYS_make_rules = 444, SYS_add_rule = 445, SYS_obey_rules = 446, ASK_VERSION = 1, BENEATH = 1 };
enum { WRITE = 1 << 1, MAKE_AND_REMOVE = 0x1ff << 4, MOVE = 1 << 13, TRUNCATE = 1 << 14 };

static long allow(int rules, int file, uint64_t rights) {
  struct __attribute__((packed)) {
    uint64_t rights;
    int32_t file;
  } rule = {rights, file};
  return SYS(add_rule, rules, BENEATH, &rule, 0);
}

static void allow_folder(int rules, const char *folder, uint64_t rights) {
  long file = SYS(open, folder, O_PATH | O_CLOEXEC);
  if (file < 0) return;
  allow(rules, file, rights);
  SYS(close, file);
}

/* With the folder that holds it, where a copy is made before it is put in place. */
static void allow_layer(int rules, const char *layer, uint64_t rights) {
  char parent[PATH_MAX];
  allow_folder(rules, joined(parent, layer, "/.."), rights);
}

/* The kernel then refuses any write that we have not redirected, here and in every child, static programs too.
   Only the first process applies the rules: ranks under separate sets of rules could not reach each other's memory. */
__attribute__((constructor)) static void forbid_other_writes(void) {
  const settings *known = folders();
  if (known->only_logs || !strcmp(value_in(environ, RESTRICTED) ?: "", known->layers)) return;
  long version = SYS(make_rules, NULL, 0, ASK_VERSION);
  if (version < 2) return; /* the first forbids every move between folders */
  uint64_t rights = WRITE | MAKE_AND_REMOVE | MOVE | (version > 2 ? TRUNCATE : 0);
  long rules = SYS(make_rules, &rights, sizeof rights, 0);
  if (rules < 0) return;
  allow_folder(rules, known->layers, rights);
  allow_layer(rules, known->bytecode_layer, rights);
  for (const char *const *layer = known->special_layers; *layer; layer++) allow_layer(rules, *layer, rights);
  for (const char *const *folder = known->downloads; *folder; folder++) allow_folder(rules, *folder, rights);
  allow_folder(rules, "/dev/shm", rights); /* the C library makes semaphores there by itself */
  for (const char *const *folder = known->passed; *folder; folder++) allow_folder(rules, *folder, rights);
  for (int output = 1; output <= 2; output++) /* /dev/stdout may lead to a log anywhere */
    if (output != rules) allow(rules, output, rights & (WRITE | TRUNCATE));
  SYS(prctl, PR_SET_NO_NEW_PRIVS, 1);
  SYS(obey_rules, rules, 0);
  SYS(close, rules);
}

static void answer_raw_call(int signal, siginfo_t *call, void *context) {
  greg_t *r = ((ucontext_t *)context)->uc_mcontext.gregs;
  const char *old = (const char *)r[REG_RSI], *new = (const char *)r[REG_R10];
  if (call->si_syscall == SYS_unlinkat) r[REG_RAX] = remove_entry(r[REG_RDI], old, r[REG_RDX]);
  else r[REG_RAX] = rename_entry(r[REG_RDI], old, r[REG_RDX], new, call->si_syscall == SYS_renameat2 ? r[REG_R8] : 0);
}

typedef struct {
  uintptr_t start, end;
} span;

static int widen_to_segment(struct dl_phdr_info *library, size_t size, void *context) {
  span *code = context;
  for (const ElfW(Phdr) *segment = library->dlpi_phdr; segment < library->dlpi_phdr + library->dlpi_phnum; segment++) {
    uintptr_t start = library->dlpi_addr + segment->p_vaddr, end = start + segment->p_memsz;
    if (segment->p_type == PT_LOAD && start <= code->start && code->start < end) return *code = (span){start, end}, 1;
  }
  return 0;
}

#define LOAD(field, skip) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field) + skip)
#define JUMP(test, value, yes, no) BPF_JUMP(BPF_JMP | test | BPF_K, (uint32_t)(value), yes, no)

static void trap_between(uintptr_t first, uintptr_t last) {
  struct sock_filter steps[] = {
      LOAD(nr, 0),
      JUMP(BPF_JEQ, SYS_renameat, 2, 0),
      JUMP(BPF_JEQ, SYS_renameat2, 1, 0),
      JUMP(BPF_JEQ, SYS_unlinkat, 0, 6),
      LOAD(instruction_pointer, 4),
      JUMP(BPF_JEQ, first >> 32, 0, 4),
      LOAD(instruction_pointer, 0),
      JUMP(BPF_JGE, first, 0, 2),
      JUMP(BPF_JGT, last, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  SYS(prctl, PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &((struct sock_fprog){sizeof steps / sizeof *steps, steps}));
}

/* Rust's tempfile, which safetensors saves through, opens with the C library but renames without it. A filter outlives
   exec and our handler does not, so only the calls from the library that holds `code` are caught. */
void catch_raw_calls_of(void *code) {
  static __thread span caught;
  span library = {(uintptr_t)code, 0};
  if ((caught.start <= library.start && library.start < caught.end) || !dl_iterate_phdr(widen_to_segment, &library)) return;
  caught = library;
  sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = answer_raw_call, .sa_flags = SA_SIGINFO}, NULL);
  SYS(prctl, PR_SET_NO_NEW_PRIVS, 1);
  for (uintptr_t first = library.start; first < library.end; first = (first | UINT32_MAX) + 1) /* a filter has 32 bits */
    trap_between(first, library.end < (first | UINT32_MAX) ? library.end : first | UINT32_MAX);
}

/* Before version 3, in Linux 6.2, Landlock lets a program truncate any file. */
bool kernel_forbids_writes(void) { return SYS(make_rules, NULL, 0, ASK_VERSION) >= 3; }
