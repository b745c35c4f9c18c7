// Preloaded, it hides AVX-512, AMX and VNNI from a process. Linux makes CPUID fault, and the
// handler answers in its place.

#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static int real_sigaction(int number, const struct sigaction* action, struct sigaction* old) {
  __typeof__(sigaction)* real = dlsym(RTLD_NEXT, "sigaction");
  return real(number, action, old);
}

// TVM and Python install handlers of their own, which would replace ours.
int sigaction(int number, const struct sigaction* action, struct sigaction* old) {
  return real_sigaction(number, number == SIGSEGV ? NULL : action, old);
}

sighandler_t signal(int number, sighandler_t handler) {
  struct sigaction action = {.sa_handler = handler, .sa_flags = SA_RESTART}, old;
  return sigaction(number, &action, &old) ? SIG_ERR : old.sa_handler;
}

static void answer(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || memcmp((void*)registers[REG_RIP], "\x0f\xa2", 2)) abort();
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0);
  if (leaf == 7) {
    // The second subleaf has nothing as old as AVX2.
    if (subleaf) a = 0;
    b &= subleaf ? 0
                 : ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW |
                     bit_AVX512VL);
    c = d = 0;
  }
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) static void start(void) {
  struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  real_sigaction(SIGSEGV, &action, NULL);
  if (syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0)) {
    perror("This processor cannot make CPUID fault");
    exit(3);
  }
}
