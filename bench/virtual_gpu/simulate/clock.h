/* One rank's clock: the timelines of its host and its streams, advanced by the entries of its log.
 *
 * The shim advances it while it records, because torch's allocator asks whether events have finished. The simulator
 * advances it again from the saved log. clock.py and work_log.py mirror these types. */
#ifndef CLOCK_H
#define CLOCK_H

#include <stddef.h>
#include <stdint.h>

enum cause { COMPUTE, MEMORY, COMMUNICATION, OFFLOAD, LAUNCH, BUBBLE, CAUSES };

/* A point in time, as the seconds that each cause has put on the critical path to it. */
typedef struct { double by[CAUSES]; } moment;

enum action {
  HOST_WORKS,    /* `amount` times the cost of `work` */
  LAUNCH_KERNEL, /* an empty kernel */
  CHARGE_KERNEL, /* lengthens the stream's last kernel by `amount` times the cost of `work` */
  COPY_TO_DEVICE, COPY_TO_HOST, /* `amount` bytes, each at the cost of `work` */
  COLLECTIVE,    /* `amount` bytes, where `work` is a communicator times PATTERNS, plus a pattern */
  RECORD_EVENT, STREAM_WAITS, /* `work` is the event, here and in the next two */
  HOST_WAITS_FOR_EVENT,
  POLL_EVENT, /* `amount` is 1 if the event had finished when it was recorded */
  HOST_WAITS_FOR_STREAM, HOST_WAITS_FOR_DEVICE,
  MARK,
  REPLAY_GRAPH, /* `amount` is 1 before a CUDA graph's entries, which take none of the host's time, and 0 after them */
  SEND_TO, RECEIVE_FROM, /* `amount` bytes of the next collective go to, or come from, the rank `work` */
};

typedef struct {
  int32_t action, stream, work, label;
  double amount;
} entry;

enum { PRICED_SIZES = 41 };
enum pattern { CHAIN, ONE_PASS, TWO_PASSES, SEND, EXCHANGE, PATTERNS };

typedef struct { double launch_s, kernel_s, queue_depth, lag_frac; } constants;
typedef struct { double network_only, multiprocessors_frac, seconds[PRICED_SIZES]; /* for 1, 2, 4 ... bytes */ } price;
typedef struct { moment stream; double host_s, kernels_s; } reading; /* at a mark */
typedef struct { double start_s, seconds; } span;

typedef struct rank_clock rank_clock;

rank_clock *clock_create(void);
void clock_destroy(rank_clock *clock);
void clock_set_constants(rank_clock *clock, const constants *given);
void clock_set_cost(rank_clock *clock, int work, int cause, double seconds);
void clock_set_price(rank_clock *clock, int collective, const price *given);

/* `peers_ready_s` is when the other ranks have reached a collective. Returns when any work on a stream ran. */
span clock_advance(rank_clock *clock, const entry *next, double peers_ready_s);

moment clock_host(const rank_clock *clock);
moment clock_event(rank_clock *clock, int event);
moment clock_stream(rank_clock *clock, int stream);
reading clock_mark(const rank_clock *clock, int number);
double seconds_at(const moment *when);

/* Grows `array` with zeros, so that `index` is in it. */
void *with_room(void *array, size_t *room, size_t index, size_t width);
#define AT(array, room, index) (((array) = with_room(array, &(room), (size_t)(index), sizeof *(array))) + (index))

#endif
