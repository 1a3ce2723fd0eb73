// Switching stacks. ucontext would make a system call at every switch, which is 50 times slower.
// This is also C, so that a test can build it with the C cross compiler.
#pragma once

#include <string.h>

// Saves the callee-saved registers on this stack and its top in `*from`, then resumes `to`.
__attribute__((visibility("hidden"))) void switch_stack(void** from, void* to) asm("switch_stack");

// Neither version ends in a plain return, which the processor would mispredict every time.
#if defined(__x86_64__)
asm(R"(
.pushsection .text
.type switch_stack, @function
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
.popsection
)");
// Six registers, the address to resume at, and the slot of a return address, for alignment.
enum { kFrameWords = 8, kResumeWord = 6 };
#elif defined(__aarch64__)
asm(R"(
.pushsection .text
.balign 4
.type switch_stack, %function
switch_stack:
  sub sp, sp, #160
  stp x19, x20, [sp, #0]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  br x30
.popsection
)");
enum { kFrameWords = 20, kResumeWord = 11 };
#else
#error "The simulator runs on x86-64 and AArch64"
#endif

// A stack on which `switch_stack` will start `body`, which must never return.
static inline void* prepare_stack(char* top, void (*body)()) {
  void** frame = (void**)top - kFrameWords;
  memset(frame, 0, kFrameWords * sizeof(void*));
  frame[kResumeWord] = (void*)body;
  return frame;
}
