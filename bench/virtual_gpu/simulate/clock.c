/* How each entry of a log advances a rank's clock. Real time never enters. */
#include "clock.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_QUEUED = 4096, MOST_RUNNING = 1024, DEFAULT_STREAM = 0 };

/* Resources that serve one transfer at a time, whatever its stream. */
enum channel { NO_CHANNEL, TO_DEVICE, TO_HOST, FABRIC, NETWORK, CHANNELS };

typedef struct { enum cause cause; double seconds; } cost;

struct rank_clock {
  constants model;
  cost *costs;
  price *prices;
  moment *streams, *events; /* when each stream is next free, and when each event finishes */
  reading *marks;
  size_t costs_room, prices_room, streams_room, events_room, marks_room, mark_count;
  moment host, device, channels[CHANNELS];
  moment queue[MOST_QUEUED]; /* when each of the latest launches ends */
  uint64_t launches, changed_polls;
  /* The collectives, and the other streams' kernels, that kernels launched from now on may still run beside. */
  struct { double start_s, end_s, multiprocessors_frac; } running[MOST_RUNNING];
  int running_count, replays_a_graph;
  double default_busy_s; /* since when the default stream has had kernels to run, with no wait between them */
  double default_done_s; /* when the last of them ends */
  double kernels_s;      /* what the default stream's kernels so far would take, if nothing ever held them up */
};

void *with_room(void *array, size_t *room, size_t index, size_t width) {
  if (index < *room) return array;
  size_t before = *room;
  if (!(array = realloc(array, (*room = 2 * index + 64) * width))) abort();
  memset((char *)array + before * width, 0, (*room - before) * width);
  return array;
}

double seconds_at(const moment *when) {
  double total = 0;
  for (int cause = 0; cause < CAUSES; cause++) total += when->by[cause];
  return total;
}

/* Whoever waits takes on the causes of what it waits for. A receive that was posted early is the exception: it has idled
 * while the waiter worked, and only the rest of its wait is bubble. */
static void not_before(moment *later, const moment *earlier) {
  double wait_s = seconds_at(earlier) - seconds_at(later);
  if (wait_s <= 0) return;
  if (earlier->by[BUBBLE] - later->by[BUBBLE] > wait_s) later->by[BUBBLE] += wait_s;
  else *later = *earlier;
}

static double overlap(double start_s, double end_s, double other_start_s, double other_end_s) {
  double shared = (end_s < other_end_s ? end_s : other_end_s) - (start_s > other_start_s ? start_s : other_start_s);
  return shared > 0 ? shared : 0;
}

static moment *stream_of(rank_clock *clock, int stream) { return AT(clock->streams, clock->streams_room, stream); }
static moment *event_of(rank_clock *clock, int event) { return AT(clock->events, clock->events_room, event); }
static cost cost_of(rank_clock *clock, int work) { return *AT(clock->costs, clock->costs_room, work); }
static price *price_of(rank_clock *clock, int collective) { return AT(clock->prices, clock->prices_room, collective); }

static moment *queue_slot(rank_clock *clock, uint64_t launch) {
  return &clock->queue[launch % (uint64_t)(clock->model.queue_depth ? clock->model.queue_depth : 1)];
}

static void extend(rank_clock *clock, moment *stream, enum cause cause, double seconds) {
  stream->by[cause] += seconds;
  *queue_slot(clock, clock->launches) = *stream;
  not_before(&clock->device, stream);
}

static moment host_after_a_launch(rank_clock *clock) {
  moment host = clock->host;
  if (clock->replays_a_graph) return host;
  not_before(&host, queue_slot(clock, clock->launches + 1)); /* the queue is full until the launch in this slot has run */
  host.by[LAUNCH] += clock->model.launch_s;
  return host;
}

static moment earliest_start(rank_clock *clock, int stream, enum channel channel) {
  moment start = *stream_of(clock, stream), host = host_after_a_launch(clock);
  not_before(&start, &host);
  if (channel) not_before(&start, &clock->channels[channel]);
  return start;
}

static span enqueue(rank_clock *clock, int stream, enum channel channel, cost work, double peers_ready_s) {
  moment start = earliest_start(clock, stream, channel), *line = stream_of(clock, stream);
  int waits = peers_ready_s > seconds_at(&start);
  if (waits) start.by[BUBBLE] += peers_ready_s - seconds_at(&start);
  clock->host = host_after_a_launch(clock);
  clock->launches += !clock->replays_a_graph;
  *line = start;
  extend(clock, line, work.cause, work.seconds);
  if (channel) {
    if (!waits) clock->channels[channel] = *line; /* a transfer that waits for its peer leaves the link to others */
  } else if (stream == DEFAULT_STREAM) {
    if (seconds_at(&start) > clock->default_done_s + clock->model.kernel_s) clock->default_busy_s = seconds_at(&start);
    clock->default_done_s = seconds_at(line), clock->kernels_s += work.seconds;
  }
  return (span){seconds_at(&start), work.seconds};
}

/* Work on another stream takes multiprocessors from the default stream's kernels: a collective some, and a kernel all.
 * The host runs ahead, so some of those kernels have been launched already, and are lengthened here. */
static void run_beside(rank_clock *clock, span other, double taken, enum cause cause) {
  double end_s = other.start_s + other.seconds;
  double lost_s = taken * overlap(other.start_s, end_s, clock->default_busy_s, clock->default_done_s);
  if (lost_s > 0) {
    moment *line = stream_of(clock, DEFAULT_STREAM);
    double waits_s = seconds_at(line) - clock->default_done_s; /* for an event, which hides as much */
    clock->default_done_s += lost_s;
    if (lost_s > waits_s) line->by[cause] += lost_s - waits_s;
    not_before(&clock->device, line);
  }
  int kept = 0;
  for (int each = clock->running_count == MOST_RUNNING; each < clock->running_count; each++)
    if (clock->running[each].end_s > seconds_at(&clock->host)) clock->running[kept++] = clock->running[each];
  clock->running[kept].start_s = other.start_s, clock->running[kept].end_s = end_s;
  clock->running[kept].multiprocessors_frac = taken;
  clock->running_count = kept + 1;
}

static double lost_to_collectives(const rank_clock *clock, double start_s, double seconds) {
  double lost_s = 0;
  for (int each = 0; each < clock->running_count; each++) {
    double taken = clock->running[each].multiprocessors_frac;
    if (taken == 1) continue;
    double end_s = start_s + seconds / (1 - taken);
    lost_s += taken * overlap(start_s, end_s, clock->running[each].start_s, clock->running[each].end_s);
  }
  return lost_s;
}

/* Kernels that each fill the GPU take turns, whatever their streams. The default stream's are the ones that wait. */
static double lost_to_other_streams(const rank_clock *clock, double start_s, double seconds) {
  double lost_s = 0;
  for (int each = 0; each < clock->running_count; each++) {
    double other_start_s = clock->running[each].start_s, other_end_s = clock->running[each].end_s;
    if (clock->running[each].multiprocessors_frac == 1 && other_start_s < start_s + seconds + lost_s)
      lost_s += overlap(start_s, other_end_s, other_start_s, other_end_s);
  }
  return lost_s;
}

static span charge(rank_clock *clock, int stream, enum cause cause, double seconds) {
  moment *line = stream_of(clock, stream);
  double start_s = seconds_at(line);
  double lag_s = cause == COMPUTE ? clock->model.lag_frac * seconds : 0; /* for the slowest GPU, paid as it builds up */
  double lost_s = lost_to_collectives(clock, start_s, seconds) + lag_s;
  double turns_s = stream == DEFAULT_STREAM ? lost_to_other_streams(clock, start_s, seconds + lost_s) : 0;
  line->by[COMMUNICATION] += lost_s;
  line->by[MEMORY] += turns_s; /* the engines' other streams run casts and copies */
  extend(clock, line, cause, seconds);
  if (stream == DEFAULT_STREAM) clock->default_done_s = seconds_at(line), clock->kernels_s += seconds + lag_s;
  else if (seconds > clock->model.kernel_s) run_beside(clock, (span){start_s, seconds}, 1, cause);
  return (span){start_s, seconds + lost_s + turns_s};
}

static enum channel channel_of(const price *table) { return table->network_only ? NETWORK : FABRIC; }

static span communicate(rank_clock *clock, const entry *next, double peers_ready_s) {
  const price *table = price_of(clock, next->work);
  size_t bytes = (size_t)next->amount;
  int power = 0;
  while (power < PRICED_SIZES - 2 && bytes >> (power + 1)) power++;
  const double *at = &table->seconds[power];
  double seconds = bytes ? at[0] + (at[1] - at[0]) * (next->amount / (double)((size_t)1 << power) - 1) : at[0];
  span ran = enqueue(clock, next->stream, channel_of(table), (cost){COMMUNICATION, seconds}, peers_ready_s);
  run_beside(clock, ran, table->multiprocessors_frac, COMMUNICATION);
  return ran;
}

moment clock_stream(rank_clock *clock, int stream) {
  moment reached = *stream_of(clock, stream);
  not_before(&reached, &clock->host);
  return reached;
}

span clock_advance(rank_clock *clock, const entry *next, double peers_ready_s) {
  switch ((enum action)next->action) {
    case HOST_WORKS: {
      cost each = cost_of(clock, next->work);
      clock->host.by[each.cause] += next->amount * each.seconds;
      break;
    }
    case LAUNCH_KERNEL: return enqueue(clock, next->stream, NO_CHANNEL, (cost){LAUNCH, clock->model.kernel_s}, 0);
    case CHARGE_KERNEL: {
      cost each = cost_of(clock, next->work);
      return charge(clock, next->stream, each.cause, next->amount * each.seconds);
    }
    case COPY_TO_DEVICE:
    case COPY_TO_HOST: {
      cost copy = {OFFLOAD, clock->model.kernel_s + next->amount * cost_of(clock, next->work).seconds};
      return enqueue(clock, next->stream, next->action == COPY_TO_DEVICE ? TO_DEVICE : TO_HOST, copy, 0);
    }
    case COLLECTIVE: return communicate(clock, next, peers_ready_s);
    case RECORD_EVENT: {
      moment reached = clock_stream(clock, next->stream);
      *event_of(clock, next->work) = reached;
      break;
    }
    case STREAM_WAITS: not_before(stream_of(clock, next->stream), event_of(clock, next->work)); break;
    case HOST_WAITS_FOR_EVENT: not_before(&clock->host, event_of(clock, next->work)); break;
    case POLL_EVENT:
      clock->changed_polls += (seconds_at(event_of(clock, next->work)) <= seconds_at(&clock->host)) != (int)next->amount;
      break;
    case HOST_WAITS_FOR_STREAM: not_before(&clock->host, stream_of(clock, next->stream)); break;
    case HOST_WAITS_FOR_DEVICE: not_before(&clock->host, &clock->device); break;
    case MARK: {
      reading now = {clock_stream(clock, next->stream), seconds_at(&clock->host), clock->kernels_s};
      *AT(clock->marks, clock->marks_room, clock->mark_count) = now;
      clock->mark_count++;
      break;
    }
    case REPLAY_GRAPH: clock->replays_a_graph = (int)next->amount; break;
    case SEND_TO:
    case RECEIVE_FROM: break;
  }
  return (span){0, 0};
}

/* Advances up to the end of the log, its next message, or its next collective whose communicator is set in `stops`.
 * With no `stops` it goes to the end. Returns the index where it stopped. */
size_t clock_run(rank_clock *clock, const entry *log, size_t from, size_t count, const char *stops, span *spans) {
  for (; from < count; from++) {
    const entry *next = &log[from];
    if (stops && (next->action >= SEND_TO || (next->action == COLLECTIVE && stops[next->work / PATTERNS]))) break;
    spans[from] = clock_advance(clock, next, 0);
  }
  return from;
}

/* When this rank could start a collective, if the others were ready. */
double clock_ready_s(rank_clock *clock, const entry *collective) {
  moment start = earliest_start(clock, collective->stream, channel_of(price_of(clock, collective->work)));
  return seconds_at(&start);
}

rank_clock *clock_create(void) { return calloc(1, sizeof(rank_clock)); }

void clock_destroy(rank_clock *clock) {
  free(clock->costs), free(clock->prices), free(clock->streams), free(clock->events), free(clock->marks), free(clock);
}

void clock_set_constants(rank_clock *clock, const constants *given) { clock->model = *given; }
void clock_set_price(rank_clock *clock, int collective, const price *given) { *price_of(clock, collective) = *given; }

void clock_set_cost(rank_clock *clock, int work, int cause, double seconds) {
  *AT(clock->costs, clock->costs_room, work) = (cost){(enum cause)cause, seconds};
}

moment clock_host(const rank_clock *clock) { return clock->host; }
moment clock_event(rank_clock *clock, int event) { return *event_of(clock, event); }
reading clock_mark(const rank_clock *clock, int number) { return clock->marks[number]; }
uint64_t clock_changed_polls(const rank_clock *clock) { return clock->changed_polls; }
