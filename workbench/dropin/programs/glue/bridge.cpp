// What Python cannot do for itself: walk the stack, catch a crash, and leave a user's function halfway.
#include "bridge.h"

#include <execinfo.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>

#include <algorithm>
#include <stdexcept>

enum { FRAMES = 48 };
enum How { RETURNED, STOPPED, EXITED, CRASHED, THREW };

// How the user's code ended. bridge.py has the same struct.
struct Ending {
  int64_t how, code;  // The code is an exit status or a signal.
  char text[256];     // an exception's message, or the CUDA call in which the crash happened
  Word address;       // at which a crash happened
  int64_t depth;
  void* frames[FRAMES];
};

enum Next { GO_ON, LEAVE, THROW };
typedef Next Server(const void* image, const char* name, const Word* arguments, void** frames, int depth, Word* result);

static Server* server;
static Ending* ending;
static thread_local sigjmp_buf* guard;
static thread_local const char* serving;
static const int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT};
static struct sigaction previous[NSIG];
static stack_t previous_stack;

static void note(How how, int code) {
  ending->how = how;
  ending->code = code;
  ending->depth = backtrace(ending->frames, FRAMES);
}

// Python's own frames must never be jumped over.
static bool can_leave() { return guard && !serving; }

static void on_crash(int signal, siginfo_t* about, void* context) {
  note(CRASHED, signal);
  ending->address = Word(about->si_addr);
  // The other frames are return addresses, which lie after their instructions. This one is made to look the same.
  char* instruction = (char*)((ucontext_t*)context)->uc_mcontext.gregs[REG_RIP];
  std::replace(ending->frames, ending->frames + FRAMES, (void*)instruction, (void*)(instruction + 1));
  snprintf(ending->text, sizeof ending->text, "%s", serving ? serving : "");
  if (can_leave()) siglongjmp(*guard, 1);
  sigaction(signal, &previous[signal], nullptr);
  raise(signal);
}

extern "C" void workbench_connect(Server* to) { server = to; }

extern "C" Word workbench_serve(const void* image, const char* name, const Word* arguments) {
  if (!server) return 0;  // Python has ended, and a library's destructors are freeing what is gone already.
  void* frames[FRAMES];
  Word result = 0;
  const char* outer = serving;
  serving = name;
  Next next = server(image, name, arguments, frames, backtrace(frames, FRAMES), &result);
  serving = outer;
  if (next == THROW) throw std::runtime_error((const char*)result);
  if (next == LEAVE && can_leave()) {
    ending->how = STOPPED;
    siglongjmp(*guard, 1);
  }
  return result;
}

extern "C" void workbench_exit(int status) {
  if (!can_leave()) return;
  note(EXITED, status);
  siglongjmp(*guard, 1);
}

// Records crashes from now on. The handler has a stack of its own, since the crash may be a stack overflow.
extern "C" void workbench_watch(Ending* record) {
  static char room[1 << 18];
  ending = record;
  backtrace(ending->frames, 1);  // The first call loads the unwinder, which a signal handler must not do.
  stack_t stack = {room, 0, sizeof room};
  sigaltstack(&stack, &previous_stack);
  struct sigaction action = {};
  action.sa_sigaction = on_crash;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int signal : SIGNALS) sigaction(signal, &action, &previous[signal]);
}

// On x86-64 a function takes its integers from six registers, its floats from eight others, and the rest from the
// stack. It leaves its result in one of the two registers in which a `Result` is returned.
struct Result {
  Word integer;
  double real;
};
struct Arguments {
  Word integers[6];
  double reals[8];
  struct Stack {
    Word words[64];
  } stack;
};
typedef Result Function(Word, Word, Word, Word, Word, Word, double, double, double, double, double, double, double,
                        double, Arguments::Stack);

// Calls a user's function, and returns even if that exits, throws or crashes. One thread at a time may be in here.
extern "C" void workbench_call(Function* function, const Arguments* arguments, Result* result, Ending* record) {
  const Word* i = arguments->integers;
  const double* r = arguments->reals;
  sigjmp_buf here;
  workbench_watch(record);
  if (!sigsetjmp(here, 1)) {
    guard = &here;
    try {
      *result = function(i[0], i[1], i[2], i[3], i[4], i[5], r[0], r[1], r[2], r[3], r[4], r[5], r[6], r[7],
                         arguments->stack);
    } catch (const std::exception& error) {
      record->how = THREW;
      snprintf(record->text, sizeof record->text, "%s", error.what());
    } catch (...) {
      record->how = THREW;
    }
  }
  guard = nullptr;
  for (int signal : SIGNALS) sigaction(signal, &previous[signal], nullptr);
  sigaltstack(&previous_stack, nullptr);
  fflush(nullptr);
}
