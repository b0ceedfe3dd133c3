/* Collectives for one rank, on the assumption that every other rank holds what it holds. */
#include "shim.h"

#include <string.h>

enum { INT32 = 2, INT64 = 4, FLOAT32 = 7, FLOAT64 = 8, SUM = 0 };
static const size_t WIDTHS[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}; /* by ncclDataType_t */

typedef struct { int ranks, rank, number, has_buffers; } communicator;

/* Set by runtime.py. It prices a new communicator, and returns its number in the log. */
int (*vgpu_add_communicator)(int ranks);

static entry collective(enum label name, const communicator *group, size_t bytes, enum pattern pattern) {
  return (entry){COLLECTIVE, 0, group->number * PATTERNS + (int)pattern, name, (double)bytes};
}

static int transfer(enum label name, const communicator *group, size_t bytes, enum pattern pattern, void *stream) {
  if (!group->has_buffers && group->ranks > 1) /* NCCL connects, and takes its buffers, at the first use */
    ((communicator *)group)->has_buffers = 1, communicators_in_use++;
  enqueue(stream, collective(name, group, bytes, pattern));
  return 0;
}

static void reduce(const void *own, void *out, size_t count, int type, int operation, int ranks) {
  if (count * WIDTHS[type] > VALUED_BYTES) return;
  memmove(out, own, count * WIDTHS[type]);
  for (size_t i = 0; operation == SUM && i < count; i++) {
    if (type == INT32) ((uint32_t *)out)[i] *= (uint32_t)ranks;
    if (type == INT64) ((uint64_t *)out)[i] *= (uint64_t)ranks;
    if (type == FLOAT32) ((float *)out)[i] *= (float)ranks;
    if (type == FLOAT64) ((double *)out)[i] *= ranks;
  }
}

int ncclAllGather(const void *own, char *out, size_t count, int type, const communicator *group, void *stream) {
  size_t bytes = count * WIDTHS[type];
  for (int rank = 0; bytes <= VALUED_BYTES && rank < group->ranks; rank++) memmove(out + rank * bytes, own, bytes);
  return transfer(ALL_GATHER, group, bytes * group->ranks, ONE_PASS, stream);
}

int ncclReduceScatter(const void *own, void *out, size_t count, int type, int operation, const communicator *group,
                      void *stream) {
  reduce(own, out, count, type, operation, group->ranks);
  return transfer(REDUCE_SCATTER, group, count * WIDTHS[type] * group->ranks, ONE_PASS, stream);
}

int ncclAllReduce(const void *own, void *out, size_t count, int type, int operation, const communicator *group,
                  void *stream) {
  reduce(own, out, count, type, operation, group->ranks);
  return transfer(ALL_REDUCE, group, count * WIDTHS[type], TWO_PASSES, stream);
}

int ncclReduce(const void *own, void *out, size_t count, int type, int operation, int root, const communicator *group,
               void *stream) {
  reduce(own, out, count, type, operation, group->ranks);
  return transfer(REDUCE, group, count * WIDTHS[type], CHAIN, stream);
}

int ncclBcast(void *data, size_t count, int type, int root, const communicator *group, void *stream) {
  return transfer(BROADCAST, group, count * WIDTHS[type], CHAIN, stream);
}

int ncclBroadcast(const void *own, void *out, size_t count, int type, int root, const communicator *group,
                  void *stream) {
  reduce(own, out, count, type, SUM, 1);
  return ncclBcast(out, count, type, root, group, stream);
}

int ncclGather(const void *own, char *out, size_t count, int type, int root, const communicator *group, void *stream) {
  size_t bytes = count * WIDTHS[type];
  for (int rank = 0; root == group->rank && bytes <= VALUED_BYTES && rank < group->ranks; rank++)
    memmove(out + rank * bytes, own, bytes);
  return transfer(GATHER, group, bytes * group->ranks, EXCHANGE, stream);
}

/* A peer sends this rank what this rank sends it, so that counts which are exchanged beforehand add up. */
int ncclAlltoAll(const void *own, void *out, size_t count, int type, const communicator *group, void *stream) {
  reduce(own, out, count * group->ranks, type, SUM, 1);
  return transfer(ALL_TO_ALL, group, count * WIDTHS[type] * group->ranks, EXCHANGE, stream);
}

ALIAS(ncclAllGatherConfig, ncclAllGather)
ALIAS(ncclAllReduceConfig, ncclAllReduce)
ALIAS(ncclAlltoAllConfig, ncclAlltoAll)
ALIAS(ncclBroadcastConfig, ncclBroadcast)
ALIAS(ncclGatherConfig, ncclGather)
ALIAS(ncclReduceConfig, ncclReduce)
ALIAS(ncclReduceScatterConfig, ncclReduceScatter)

/* Point to point. The messages of a group travel together, and both ways at once. */

typedef struct {
  void *data;
  size_t bytes;
  int peer, received;
  const communicator *group;
  void *stream;
} message;

static __thread message *messages;
static __thread int waiting, room, depth;

/* As in an all-to-all, or else round a ring. With nothing sent to go by, it reads as zeros. */
static void deliver(const message *to) {
  const message *from = NULL;
  for (const message *each = messages; each < messages + waiting; each++)
    if (!each->received && each->bytes == to->bytes && (!from || each->peer == to->peer)) from = each;
  if (from) memmove(to->data, from->data, to->bytes);
  else memset(to->data, 0, to->bytes);
}

static void send_all_of(const message *first) {
  const communicator *group = first->group;
  size_t bytes[2] = {0, 0}; /* sent and received */
  int to_itself = 0;
  for (message *each = messages; each < messages + waiting; each++) {
    if (each->group != group) continue;
    if (each->received && each->bytes && each->bytes <= VALUED_BYTES) deliver(each);
    bytes[each->received] += each->bytes;
    to_itself |= each->peer == group->rank && each->bytes;
    each->group = NULL;
  }
  enum label name = to_itself ? ALL_TO_ALL : !bytes[1] ? SENDS : !bytes[0] ? RECEIVES : BOTH;
  transfer(name, group, bytes[bytes[1] > bytes[0]], to_itself ? EXCHANGE : SEND, first->stream);
}

int ncclGroupStart(void) {
  depth++;
  return 0;
}

int ncclGroupEnd(void) {
  if (depth && --depth) return 0;
  for (int index = 0; index < waiting; index++)
    if (messages[index].group) send_all_of(&messages[index]);
  return waiting = 0;
}

static int post(message given) {
  if (waiting == room && !(messages = realloc(messages, (size_t)(room = 2 * room + 16) * sizeof *messages))) abort();
  messages[waiting++] = given;
  return depth ? 0 : ncclGroupEnd();
}

int ncclSend(void *data, size_t count, int type, int peer, const communicator *group, void *stream) {
  return post((message){data, count * WIDTHS[type], peer, 0, group, stream});
}

int ncclRecv(void *data, size_t count, int type, int peer, const communicator *group, void *stream) {
  return post((message){data, count * WIDTHS[type], peer, 1, group, stream});
}

/* Communicators. An id is passed by value, and so on the stack, which leaves the rank as the third argument. */

int ncclCommInitRank(communicator **out, int ranks, int rank) {
  if (!(*out = malloc(sizeof **out))) return 1;
  **out = (communicator){ranks, rank, vgpu_add_communicator(ranks), 0};
  return 0;
}

/* Only the other ranks know how many share a colour, so Python says it beforehand. If not, they all do. */
static int next_group_ranks;
enum { NO_COLOUR = -1 }; /* other negative colours come of hashing, and are groups like any other */
void vgpu_next_group(int ranks) { next_group_ranks = ranks; }

int ncclCommSplit(communicator *parent, int colour, int key, communicator **out) {
  *out = NULL;
  return colour == NO_COLOUR ? 0 : ncclCommInitRank(out, next_group_ranks ? next_group_ranks : parent->ranks, key);
}

ALIAS(ncclCommInitRankConfig, ncclCommInitRank)
ALIAS(ncclCommInitRankScalable, ncclCommInitRank)
int ncclCommGetAsyncError(communicator *group, int *error) { return *error = 0; }

int ncclCommUserRank(communicator *group, int *rank) {
  *rank = group->rank;
  return 0;
}

int ncclCommRegister(communicator *group, void *start, size_t bytes, void **handle) {
  *handle = start;
  return 0;
}

ALIAS(ncclCommWindowRegister, ncclCommRegister)
SUCCEEDS(ncclCommDeregister)
SUCCEEDS(ncclCommWindowDeregister)

int ncclCommCount(communicator *group, int *ranks) {
  *ranks = group->ranks;
  return 0;
}

int ncclRedOpCreatePreMulSum(int *operation) { return *operation = SUM; }

SUCCEEDS(ncclRedOpDestroy)
SUCCEEDS(ncclGetUniqueId)
int ncclCommFinalize(void) { return cudaDeviceSynchronize(); }

int ncclCommDestroy(communicator *group) {
  if (group) communicators_in_use -= group->has_buffers, group->has_buffers = 0;
  return 0;
}

ALIAS(ncclCommAbort, ncclCommDestroy)
