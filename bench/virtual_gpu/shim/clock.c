/* Streams, events and launches, on a clock that real time never enters. */
#include "shim.h"

#include <pthread.h>

enum { MOST_QUEUED = 4096, POLLS_THAT_MEAN_WAITING = 10000, MOST_RUNNING = 1024 };

constants model;
pricing *price_collective;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static moment host, device, default_stream, channels[CHANNELS];
static moment queue[MOST_QUEUED]; /* when each of the latest launches ends */
static uint64_t launches;
static moment *uncharged; /* the stream of a kernel whose cost Python has yet to give */
static __thread int launches_work; /* false in NCCL's watchdog, whose polling follows real time */
static __thread int polls;

/* The collectives, and the other streams' kernels, that kernels launched from now on may still run beside. */
static struct { double start_s, end_s, multiprocessors_frac; } running[MOST_RUNNING];
static int running_count;
static double default_stream_busy_s; /* since when it has had kernels to run, with no wait between them */
static double default_stream_done_s; /* when the last of them ends */

double vgpu_kernels_s; /* that the default stream's kernels so far would take, if nothing ever held them up */

static double seconds_at(const moment *when) {
  double total = 0;
  for (int cause = 0; cause < CAUSES; cause++) total += when->by[cause];
  return total;
}

static void not_before(moment *later, const moment *earlier) {
  if (seconds_at(earlier) > seconds_at(later)) *later = *earlier;
}

/* Handles 0 to 2 are the default streams. Any other points at the moment when that stream is next free. */
static moment *timeline(void *stream) { return (uintptr_t)stream <= 2 ? &default_stream : stream; }

static moment *newest_queued(void) { return &queue[launches % (uint64_t)(model.queue_depth ? model.queue_depth : 1)]; }

static void extend(moment *stream, enum cause cause, double seconds) {
  stream->by[cause] += seconds;
  *newest_queued() = *stream;
  not_before(&device, stream);
}

static double overlap(double start_s, double end_s, double other_start_s, double other_end_s) {
  double shared = (end_s < other_end_s ? end_s : other_end_s) - (start_s > other_start_s ? start_s : other_start_s);
  return shared > 0 ? shared : 0;
}

/* Returns when it starts. The caller holds the lock. */
static double begin(void *stream, enum channel channel, enum cause cause, double seconds, const char *name,
                    size_t bytes) {
  launches_work = 1;
  polls = 0;
  launches++;
  not_before(&host, newest_queued()); /* the queue is full until the launch in this slot has run */
  host.by[LAUNCH] += model.launch_s;
  moment *line = timeline(stream);
  not_before(line, &host);
  if (channel) not_before(line, &channels[channel]);
  double start_s = seconds_at(line);
  trace_span(stream, start_s, seconds, name, bytes);
  extend(line, cause, seconds);
  if (channel) channels[channel] = *line;
  uncharged = channel ? NULL : line;
  if (uncharged == &default_stream) {
    if (start_s > default_stream_done_s + model.kernel_s) default_stream_busy_s = start_s;
    default_stream_done_s = seconds_at(line), vgpu_kernels_s += seconds;
  }
  return start_s;
}

void enqueue(void *stream, enum channel channel, enum cause cause, double seconds, const char *name, size_t bytes) {
  pthread_mutex_lock(&lock);
  begin(stream, channel, cause, seconds, name, bytes);
  pthread_mutex_unlock(&lock);
}

static double seconds_for(const price *cost, size_t bytes) {
  int power = 0;
  while (power < PRICED_SIZES - 2 && bytes >> (power + 1)) power++;
  const double *at = &cost->seconds[power];
  return bytes ? at[0] + (at[1] - at[0]) * ((double)bytes / (double)((size_t)1 << power) - 1) : at[0];
}

/* It takes multiprocessors from the kernels beside it: a collective some, and another stream's kernel all. The host runs
 * ahead, so some of those have been launched already, and are made up for here. The others are as they are charged. */
static void run_beside(double start_s, double seconds, double taken, enum cause cause) {
  double lost_s = taken * overlap(start_s, start_s + seconds, default_stream_busy_s, default_stream_done_s);
  if (lost_s > 0) {
    double waits_s = seconds_at(&default_stream) - default_stream_done_s; /* for an event, which hides as much */
    default_stream_done_s += lost_s;
    if (lost_s > waits_s) default_stream.by[cause] += lost_s - waits_s;
    not_before(&device, &default_stream);
  }
  int kept = 0;
  for (int each = running_count == MOST_RUNNING; each < running_count; each++)
    if (running[each].end_s > seconds_at(&host)) running[kept++] = running[each];
  running[kept].start_s = start_s, running[kept].end_s = start_s + seconds, running[kept].multiprocessors_frac = taken;
  running_count = kept + 1;
}

void enqueue_collective(void *stream, const price *cost, const char *name, size_t bytes) {
  pthread_mutex_lock(&lock);
  double seconds = seconds_for(cost, bytes);
  double start_s = begin(stream, cost->network_only ? NETWORK : FABRIC, COMMUNICATION, seconds, name, bytes);
  run_beside(start_s, seconds, cost->multiprocessors_frac, COMMUNICATION);
  pthread_mutex_unlock(&lock);
}

static double lost_to_collectives(double start_s, double seconds) {
  double lost_s = 0;
  for (int each = 0; each < running_count; each++) {
    double taken = running[each].multiprocessors_frac;
    if (taken == 1) continue;
    lost_s += taken * overlap(start_s, start_s + seconds / (1 - taken), running[each].start_s, running[each].end_s);
  }
  return lost_s;
}

/* Kernels that each fill the card take turns, whatever their streams. The default stream's are the ones that wait. */
static double lost_to_other_streams(double start_s, double seconds) {
  double lost_s = 0;
  for (int each = 0; each < running_count; each++)
    if (running[each].multiprocessors_frac == 1 && running[each].start_s < start_s + seconds + lost_s)
      lost_s += overlap(start_s, running[each].end_s, running[each].start_s, running[each].end_s);
  return lost_s;
}

void launch(void *stream) { enqueue(stream, NO_CHANNEL, LAUNCH, model.kernel_s, NULL, 0); }

static int wait_for(const moment *when) {
  pthread_mutex_lock(&lock);
  not_before(&host, when);
  pthread_mutex_unlock(&lock);
  return 0;
}

void wait_for_stream(void *stream) { wait_for(timeline(stream)); }

/* Code that asks again and again, and launches nothing meanwhile, is waiting. */
static int has_passed(const moment *when) {
  pthread_mutex_lock(&lock);
  int passed = seconds_at(when) <= seconds_at(&host);
  pthread_mutex_unlock(&lock);
  if (passed) return 0;
  return launches_work && ++polls >= POLLS_THAT_MEAN_WAITING ? wait_for(when) : cudaErrorNotReady;
}

/* For Python. */

void vgpu_begin(const constants *given, pricing *ask) { model = *given, price_collective = ask; }

void vgpu_now(moment *out) {
  pthread_mutex_lock(&lock);
  *out = host;
  pthread_mutex_unlock(&lock);
}

void vgpu_launch(void *stream) { launch(stream); }

int vgpu_launched(void) { return uncharged != NULL; }

/* An operator's cost is known only once it has run and its output has a shape. It goes to its last kernel. */
void vgpu_charge(int cause, double seconds) {
  pthread_mutex_lock(&lock);
  if (uncharged) {
    double start_s = seconds_at(uncharged), lost_s = lost_to_collectives(start_s, seconds);
    double lag_s = cause == COMPUTE ? model.lag_frac * seconds : 0; /* for the slowest card, paid as it builds up */
    lost_s += lag_s;
    uncharged->by[COMMUNICATION] += lost_s;
    double turns_s = uncharged == &default_stream ? lost_to_other_streams(start_s, seconds + lost_s) : 0;
    uncharged->by[MEMORY] += turns_s; /* for casts and copies, as the engines' streams run */
    extend(uncharged, (enum cause)cause, seconds), trace_lengthen(seconds + lost_s + turns_s);
    if (uncharged == &default_stream) default_stream_done_s = seconds_at(uncharged), vgpu_kernels_s += seconds + lag_s;
    else if (seconds > model.kernel_s) run_beside(start_s, seconds, 1, (enum cause)cause);
  }
  uncharged = NULL;
  pthread_mutex_unlock(&lock);
}

void vgpu_host_works(int cause, double seconds) {
  pthread_mutex_lock(&lock);
  host.by[cause] += seconds;
  pthread_mutex_unlock(&lock);
}

/* The clock starts with the first launch, and until then a program's timers keep to real time. */
void vgpu_dispatch(double seconds) {
  if (launches) vgpu_host_works(LAUNCH, seconds);
}

/* Not a thread's that has never launched, since it works beside those that do. */
void python_calls(void) {
  if (launches_work) vgpu_host_works(LAUNCH, model.call_s);
}

uint64_t launches_so_far(void) { return launches; }

/* A forked child may have been given the lock held. A data loader's worker launches nothing, and so never takes it. */
static void forget_the_parent(void) { launches_work = 0; }
__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_the_parent); }

/* Streams and events. */

static int create(void **handle) {
  *handle = calloc(1, sizeof(moment));
  return *handle ? 0 : fail(cudaErrorMemoryAllocation);
}

int cudaStreamCreate(void **stream) { return create(stream); }
int cudaStreamCreateWithFlags(void **stream) { return create(stream); }
int cudaStreamCreateWithPriority(void **stream) { return create(stream); }
int cudaEventCreate(void **event) { return create(event); }
int cudaEventCreateWithFlags(void **event) { return create(event); }
SUCCEEDS(cudaStreamDestroy)

int cudaEventDestroy(moment *event) {
  free(event);
  return 0;
}

int cudaEventRecord(moment *event, void *stream) {
  pthread_mutex_lock(&lock);
  *event = *timeline(stream);
  not_before(event, &host);
  pthread_mutex_unlock(&lock);
  return 0;
}

int cudaEventRecordWithFlags(moment *event, void *stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(void *stream, const moment *event) {
  pthread_mutex_lock(&lock);
  not_before(timeline(stream), event);
  pthread_mutex_unlock(&lock);
  return 0;
}

int cudaEventElapsedTime(float *milliseconds, const moment *start, const moment *end) {
  *milliseconds = (float)(1000 * (seconds_at(end) - seconds_at(start)));
  return 0;
}

int cudaEventQuery(const moment *event) { return has_passed(event); }
int cudaStreamQuery(void *stream) { return has_passed(timeline(stream)); }
int cudaEventSynchronize(const moment *event) { return wait_for(event); }
int cudaStreamSynchronize(void *stream) { return wait_for(timeline(stream)); }
int cudaDeviceSynchronize(void) { return wait_for(&device); }

ALIAS(cuStreamSynchronize, cudaStreamSynchronize)
ALIAS(cuCtxSynchronize, cudaDeviceSynchronize)

int cudaStreamGetPriority(void *stream, int *priority) { return *priority = 0; }
int cudaStreamIsCapturing(void *stream, int *capturing) { return *capturing = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *capturing) { return *capturing = 0; }
int cudaStreamGetCaptureInfo_v2(void *stream, int *capturing) { return *capturing = 0; }
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
