/* Charges the host for each Python call of the program's. See python_calls.py. */
#include "shim.h"

#include <dlfcn.h>
#include <pthread.h>

/* Python's own types are opaque here, since an environment may have no headers for it. */
typedef void *evaluator(void *thread, void **frame, int throwing);
typedef int question(void *code);

enum { KNOWN_CODES = 1 << 17, FRAME_WORDS = 8, TAG_BITS = 3 };

static evaluator *evaluate;
static question *is_off_the_clock;
static void (*hold)(void *object);
static void *sought_code;
static int code_word = -1; /* where a frame has its code, which differs by version */
static struct { void *code; int off; } known[KNOWN_CODES];
static int known_count, stopped;
static __thread int off;

static void *code_at(void **frame, int word) { return (void *)((uintptr_t)frame[word] & ~(uintptr_t)TAG_BITS); }

/* A known code object is held, so that no other takes its address. */
static int leaves_the_clock(void *code) {
  size_t slot = ((uintptr_t)code >> 4) * 0x9E3779B97F4A7C15u >> 47;
  while (known[slot].code && known[slot].code != code) slot = (slot + 1) % KNOWN_CODES;
  if (known[slot].code) return known[slot].off;
  off = 1;
  int answer = is_off_the_clock(code);
  off = 0;
  if (!known[slot].code && known_count < KNOWN_CODES / 2) {
    hold(known[slot].code = code);
    known[slot].off = answer, known_count++;
  }
  return answer;
}

/* A generator that is thrown into has an exception pending, with which no Python may be called. */
static void *charging(void *thread, void **frame, int throwing) {
  if (off || throwing || stopped) return evaluate(thread, frame, throwing);
  if (!leaves_the_clock(code_at(frame, code_word))) {
    python_calls();
    return evaluate(thread, frame, throwing);
  }
  off = 1;
  void *result = evaluate(thread, frame, throwing);
  off = 0;
  return result;
}

static void *seeking(void *thread, void **frame, int throwing) {
  for (int word = 0; word < FRAME_WORDS && code_word < 0; word++)
    if (code_at(frame, word) == sought_code) code_word = word;
  return evaluate(thread, frame, throwing);
}

/* As Python shuts down, and in a forked child, which may have been given the clock locked. */
void vgpu_stop_charging_calls(void) { stopped = 1; }

static void *python(const char *name) { return dlsym(RTLD_DEFAULT, name); }

/* Returns whether this Python lets its calls be followed. `function` is any that takes nothing, and `code` is its. */
int vgpu_charge_calls(void *function, void *code, question *ask) {
  void (*set)(void *, evaluator *) = python("_PyInterpreterState_SetEvalFrameFunc");
  evaluator *(*get)(void *) = python("_PyInterpreterState_GetEvalFrameFunc");
  is_off_the_clock = ask, stopped = 0;
  if (evaluate || !set || !get) return code_word >= 0;
  void *interpreter = ((void *(*)(void))python("PyInterpreterState_Get"))();
  evaluate = get(interpreter), hold = python("Py_IncRef"), sought_code = code;
  pthread_atfork(NULL, NULL, vgpu_stop_charging_calls);
  set(interpreter, seeking);
  ((void *(*)(void *))python("PyObject_CallNoArgs"))(function);
  set(interpreter, code_word < 0 ? evaluate : charging);
  return code_word >= 0;
}
