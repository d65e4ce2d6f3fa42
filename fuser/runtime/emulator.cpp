// Runs a kernel's threads as fibers on the host, and checks more than hardware does.
//
// Blocks run one after another, and so do a block's warps between barriers. A thread runs until it ends or
// waits at a barrier or a shuffle. The first broken rule ends the launch with a message.
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if !__has_builtin(__builtin_bit_cast)
#error "this compiler is too old for the kernels' headers"
#endif

#if !defined(__x86_64__) || defined(FUSER_PORTABLE_FIBERS)
#include <ucontext.h>
#define FUSER_UCONTEXT
#endif

// emulator.py has the twin of this record.
struct Buffer {
  const char* name;
  char* data;
  long long span;      // elements from the first to the last
  long long elements;  // that a kernel which writes it must write
  long long itemsize;
  unsigned char* written;  // one flag for each element of the span; null if the kernel only reads it
  long long writes;
};

extern "C" {
struct FuserDim { unsigned x; };
FuserDim fuser_thread, fuser_block;
}

namespace {

constexpr int WARP = 32, MAX_THREADS = 1024, MAX_SHARED = 48 * 1024;
constexpr size_t STACK_BYTES = 256 * 1024, GUARD_BYTES = 64 * 1024;
constexpr int NOBODY = -1, SEVERAL = -2;

#ifdef FUSER_UCONTEXT
using Context = ucontext_t;

void switch_context(Context* from, Context* to) { swapcontext(from, to); }

void prepare_context(Context* context, char* stack, size_t size, void (*entry)()) {
  getcontext(context);
  context->uc_stack.ss_sp = stack;
  context->uc_stack.ss_size = size;
  context->uc_link = nullptr;
  makecontext(context, entry, 0);
}
#else
// swapcontext makes a system call for the signal mask, which costs a hundred times the switch itself.
using Context = void*;

extern "C" void fuser_switch_context(Context* from, Context* to);
asm(R"(
  .pushsection .text
  .globl fuser_switch_context
  .hidden fuser_switch_context
  .type fuser_switch_context, @function
fuser_switch_context:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq (%rsi), %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
  .popsection
)");

void switch_context(Context* from, Context* to) { fuser_switch_context(from, to); }

void prepare_context(Context* context, char* stack, size_t size, void (*entry)()) {
  // Six saved registers, the address to start at, and a slot that aligns the stack as a call would.
  void** frame = reinterpret_cast<void**>(stack + size) - 8;
  memset(frame, 0, 8 * sizeof(void*));
  frame[6] = reinterpret_cast<void*>(entry);
  *context = frame;
}
#endif

enum class State { NEW, AT_SHUFFLE, AT_BARRIER, ENDED };

struct Thread {
  Context context;
  State state;
  int stack;
  int mask;
  unsigned __int128 offered, received;
};

// Who touched a word of shared memory since the last barrier.
struct SharedWord {
  bool written;
  int epoch, writer, reader;
};

Thread threads[MAX_THREADS];
Context scheduler;
char* stacks;
int free_stacks[MAX_THREADS], free_count;

void (*kernel)(void**);
void** kernel_arguments;
char message[512];

alignas(16) char shared[MAX_SHARED];
SharedWord shared_words[MAX_SHARED / 4];
int shared_bytes, epoch;

void wait(State state) {
  Thread& thread = threads[fuser_thread.x];
  thread.state = state;
  switch_context(&thread.context, &scheduler);
}

// Abandons the running thread; the scheduler sees the message and ends the launch.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  const int length = vsnprintf(message, sizeof message / 2, format, arguments);
  va_end(arguments);
  if (length < int(sizeof message / 2)) {
    snprintf(message + length, sizeof message / 2, " (thread %u of block %u)", fuser_thread.x, fuser_block.x);
  }
  wait(State::ENDED);
  abort();
}

void thread_main() {
  kernel(kernel_arguments);
  wait(State::ENDED);
}

void resume(int number) {
  Thread& thread = threads[number];
  if (thread.state == State::NEW) {
    thread.stack = free_stacks[--free_count];
    // Staggered tops keep the stacks from all landing in the same sets of the cache.
    const size_t size = STACK_BYTES - thread.stack % 64 * 192;
    char* bottom = stacks + thread.stack * (GUARD_BYTES + STACK_BYTES) + GUARD_BYTES;
    prepare_context(&thread.context, bottom, size, thread_main);
  }
  fuser_thread.x = number;
  switch_context(&scheduler, &thread.context);
  if (thread.state == State::ENDED) free_stacks[free_count++] = thread.stack;
}

bool agree(int first, int second) {
  const State mine = threads[first].state, theirs = threads[second].state;
  if (mine == theirs) return true;
  const char* what = mine == State::AT_SHUFFLE || theirs == State::AT_SHUFFLE ? "shuffle" : "barrier";
  snprintf(message, sizeof message, "a %s that not all threads reach (threads %d and %d of block %u)", what, first,
           second, fuser_block.x);
  return false;
}

// Runs a warp up to its next barrier or its end.
bool run_warp(int first, bool reverse) {
  for (;;) {
    for (int turn = 0; turn < WARP; ++turn) {
      resume(first + (reverse ? WARP - 1 - turn : turn));
      if (message[0]) return false;
    }
    for (int lane = 1; lane < WARP; ++lane) {
      if (!agree(first, first + lane)) return false;
    }
    if (threads[first].state != State::AT_SHUFFLE) return true;
    for (int lane = 0; lane < WARP; ++lane) {
      Thread& thread = threads[first + lane];
      thread.received = threads[first + (lane ^ thread.mask) % WARP].offered;
    }
  }
}

bool run_block(int size, bool reverse) {
  for (int number = 0; number < size; ++number) threads[number].state = State::NEW;
  memset(shared, 0xff, shared_bytes);
  memset(shared_words, 0, shared_bytes / 4 * sizeof(SharedWord));
  for (epoch = 1;; ++epoch) {
    for (int turn = 0; turn < size; turn += WARP) {
      if (!run_warp(reverse ? size - WARP - turn : turn, reverse)) return false;
    }
    for (int first = WARP; first < size; first += WARP) {
      if (!agree(0, first)) return false;
    }
    if (threads[0].state == State::ENDED) return true;
  }
}

bool map_stacks() {
  const size_t each = GUARD_BYTES + STACK_BYTES;
  void* memory = mmap(nullptr, MAX_THREADS * each, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return false;
  for (int stack = 0; stack < MAX_THREADS; ++stack) {
    char* bottom = static_cast<char*>(memory) + stack * each + GUARD_BYTES;
    if (mprotect(bottom, STACK_BYTES, PROT_READ | PROT_WRITE)) return false;
  }
  stacks = static_cast<char*>(memory);
  return true;
}

}  // namespace

extern "C" {

void* fuser_access(Buffer* buffer, long long offset, int count, int alignment, bool write) {
  const char* verb = write ? "write" : "read";
  if (offset < 0 || offset > buffer->span - count) {
    fail("out-of-bounds %s of %s: offset %lld, width %d, span %lld", verb, buffer->name, offset, count, buffer->span);
  }
  char* address = buffer->data + offset * buffer->itemsize;
  if (reinterpret_cast<uintptr_t>(address) & (alignment - 1)) {
    fail("misaligned %s of %s: offset %lld, alignment %d", verb, buffer->name, offset, alignment);
  }
  if (write) {
    if (!buffer->written) fail("write to %s, which is only for reading", buffer->name);
    for (long long at = offset; at < offset + count; ++at) {
      if (buffer->written[at]) fail("second write to an element of %s: offset %lld", buffer->name, at);
      buffer->written[at] = 1;
    }
    buffer->writes += count;
  }
  return address;
}

void* fuser_shared(int offset, int size, bool write) {
  if (offset < 0 || offset + size > shared_bytes) fail("out-of-bounds access to shared memory: byte %d", offset);
  const int me = fuser_thread.x;
  for (int at = offset / 4; at <= (offset + size - 1) / 4; ++at) {
    SharedWord& word = shared_words[at];
    if (word.epoch != epoch) word = {word.written, epoch, NOBODY, NOBODY};
    if ((word.writer != NOBODY && word.writer != me) || (write && word.reader != NOBODY && word.reader != me)) {
      fail("race on shared memory, with no barrier between two threads' accesses: byte %d", offset);
    }
    if (write) {
      word.written = true;
      word.writer = me;
    } else {
      if (!word.written) fail("read of shared memory that nothing wrote: byte %d", offset);
      word.reader = word.reader == NOBODY || word.reader == me ? me : SEVERAL;
    }
  }
  return shared + offset;
}

void fuser_shuffle_xor(void* value, int size, int mask) {
  Thread& thread = threads[fuser_thread.x];
  memcpy(&thread.offered, value, size);
  thread.mask = mask;
  wait(State::AT_SHUFFLE);
  memcpy(value, &thread.received, size);
}

void fuser_barrier() { wait(State::AT_BARRIER); }

void fuser_fail(const char* what) { fail("%s", what); }

// Returns null, or what went wrong.
const char* fuser_launch(void (*entry)(void**), void** arguments, long long grid, int block, int shared_size,
                         bool reverse) {
  if (grid < 1 || grid > INT32_MAX || block < WARP || block > MAX_THREADS || block % WARP || shared_size > MAX_SHARED) {
    return "a launch shape that a GPU would refuse";
  }
  if (!stacks && !map_stacks()) return "out of memory for the threads' stacks";
  kernel = entry;
  kernel_arguments = arguments;
  shared_bytes = shared_size;
  message[0] = 0;
  for (free_count = 0; free_count < MAX_THREADS; ++free_count) free_stacks[free_count] = MAX_THREADS - 1 - free_count;
  for (long long turn = 0; turn < grid; ++turn) {
    fuser_block.x = reverse ? grid - 1 - turn : turn;
    if (!run_block(block, reverse)) return message;
  }
  return nullptr;
}

}  // extern "C"
