"""Made-up logs of ranks, in which work takes whole seconds."""

from virtual_gpu.costs.collectives import Pattern
from virtual_gpu.costs.topology import Cluster
from virtual_gpu.simulate.work_log import Action, Communicator, Entry, WorkLog


class Rank:
    def __init__(self, rank=0, ranks=1, per_node=8):
        self.log = WorkLog(
            rank, Cluster(ranks, min(ranks, per_node)), communicators=[Communicator([*range(ranks)], ranks)]
        )

    def _number(self, table, value):
        table += [value] * (value not in table)
        return table.index(value)

    def add(self, action, stream=0, work=0, label="kernel", amount=0):
        self.log.entries += bytes(Entry(action, stream, work, self._number(self.log.labels, label), amount))
        return self

    def kernel(self, seconds, stream=0):
        """Of a cause that has no allowance for the slowest GPU."""
        work = self._number(self.log.works, ("unit", "host_second"))
        return self.add(Action.LAUNCH_KERNEL, stream).add(Action.CHARGE_KERNEL, stream, work, amount=seconds)

    def host(self, seconds):
        return self.add(Action.HOST_WORKS, work=self._number(self.log.works, ("unit", "host_second")), amount=seconds)

    def collective(self, name="all_reduce", size=0, stream=0, members=None):
        group = self._number(self.log.communicators, Communicator(members, len(members))) if members else 0
        pattern = Pattern.TWO_PASSES if name == "all_reduce" else Pattern.ONE_PASS
        return self.add(Action.COLLECTIVE, stream, group * len(Pattern) + pattern, name, amount=size)

    def exchange(self, to=None, source=None):
        for action, peer in ((Action.SEND_TO, to), (Action.RECEIVE_FROM, source)):
            if peer is not None:
                self.add(action, work=peer, amount=8)
        name = "recv" if to is None else "send" if source is None else "send_recv"
        return self.add(Action.COLLECTIVE, 0, Pattern.SEND, name)

    def record(self, event, stream=0):
        return self.add(Action.RECORD_EVENT, stream, event)

    def wait(self, event, stream=0):
        return self.add(Action.STREAM_WAITS, stream, event)

    def mark(self, name):
        return self.add(Action.MARK, label=name)
