"""Gives parts their places in a model's queue.

The queue's bookkeeping is a third of a small request's cost. So parts that can be merged are gathered until
the queue's next dispatch, and those of one tenant and class then share a place, if there is room to send them
at once. Whatever has to wait gets a place of its own, so a backlog is ordered request by request.
"""

import math
import time
from collections import defaultdict
from collections.abc import Hashable

from control_plane.gateway.errors import RequestError
from control_plane.gateway.models.model import Model
from control_plane.gateway.models.queue import ModelQueue
from control_plane.gateway.models.sequences import SequenceState
from control_plane.gateway.pipeline.calls import Outgoing, Part
from control_plane.gateway.requests.merging import MAX_MERGED_BYTES
from control_plane.gateway.telemetry.stalls import Stalls
from control_plane.gateway.upstreams.fleet import Fleet
from control_plane.gateway.upstreams.replica import SHARED

# Every queued request costs this much beyond its own bytes.
QUEUED_OVERHEAD_BYTES = 1000


class Queueing:
    def __init__(self, fleet: Fleet, stalls: Stalls) -> None:
        self._fleet, self._stalls = fleet, stalls
        self._gathered: dict[Model, defaultdict[Hashable, list[Part]]] = {}

    def add(self, part: Part, model: Model, sequence: SequenceState | None) -> None:
        """A part that is refused is ended, now or later."""
        caller, key = part.caller, part.sub.merge_key
        if key is None or self._fleet.has_reservations:
            self._offer_alone(part, model, sequence)
            return
        if (groups := self._gathered.get(model)) is None:
            groups = self._gathered[model] = defaultdict(list)
            model.queues[SHARED].before_dispatch(lambda: self._offer_gathered(model))
        groups[caller.tenant.name, caller.sla.name, key].append(part)

    def _offer_gathered(self, model: Model) -> None:
        groups, queue, now = self._gathered.pop(model).values(), model.queues[SHARED], time.monotonic()
        spare_rows = most_rows = 0
        if (count := sum(map(len, groups))) > len(groups):
            rooms = queue.rooms(now, model.merge_rows)
            if rooms:
                # They are spread over the replicas, and each lot finds one that has room for all of it.
                most_rows = min(*rooms, math.ceil(count * next(iter(groups))[0].sub.rows / len(rooms)))
                spare_rows = min(rooms) * len(rooms) - (len(rooms) - 1) * (most_rows - 1)
        for group in groups:
            parts = [part for part in group if part.on_end]
            while len(parts) > 1 and spare_rows:
                if not (taken := self._offer_together(parts, model, queue, min(most_rows, spare_rows))):
                    break
                spare_rows, parts = spare_rows - taken.rows, parts[len(taken.parts) :]
            for part in parts:
                if part.on_end:
                    self._offer_alone(part, model, None)

    def _offer_together(
        self, parts: list[Part], model: Model, queue: ModelQueue, most_rows: int
    ) -> Outgoing | None:
        """As many of them as fit."""
        count = rows = size_bytes = work = 0
        for part in parts:
            sub = part.sub
            if rows + sub.rows > most_rows or size_bytes + sub.size_bytes > MAX_MERGED_BYTES:
                break
            count, rows, size_bytes = count + 1, rows + sub.rows, size_bytes + sub.size_bytes
            work += sub.prompt_tokens
        if count < 2:
            return None
        out = self._outgoing(parts[:count], model, rows, size_bytes, work)
        # Less urgent work goes in small steps, so that it can give way.
        if out.urgent_target_s < math.inf or queue.placement.yields(out):
            return None
        try:
            self._offer(out, queue)
        except RequestError:
            return None
        return out

    def _offer_alone(self, part: Part, model: Model, sequence: SequenceState | None) -> None:
        sub, caller, fleet = part.sub, part.caller, self._fleet
        out = self._outgoing([part], model, sub.rows, sub.size_bytes, sub.prompt_tokens)
        out.sequence = sequence
        if sub.output_tokens and len(fleet.replicas) > 1:
            out.prefix_keys = sub.prefix_keys(caller.tenant.name)
        # A sequence under way holds a place in Triton, so it is not refused or kept behind new ones.
        if continues := sub.sequence is not None and not sub.sequence.starts:
            out.first_output_target_s = out.tpot_target_s = math.inf
        try:
            self._offer(out, model.queue_for(fleet.pools_for(caller.tenant.name, caller.sla.name), out))
        except RequestError as error:
            part.end(error.with_traceback(None))
            return
        if continues:
            out.queue.send_now(out, sequence.replica if sequence else "")

    def _outgoing(self, parts: list[Part], model: Model, rows: int, size_bytes: int, work: int) -> Outgoing:
        first = parts[0]
        sub, tenant, sla, arrived_at = (
            first.sub,
            first.caller.tenant,
            first.caller.sla,
            first.caller.arrived_at,
        )
        terms = model.terms(sla)
        model.class_seen_at[sla.name] = arrived_at
        out = Outgoing(
            tenant.name,
            tenant.weight,
            sla.priority,
            arrived_at,
            work,
            sub.output_tokens,
            rows,
            size_bytes + QUEUED_OVERHEAD_BYTES * len(parts),
            sub.streams,
        )
        if terms.more_urgent:
            out.urgent_target_s, out.urgent_tpot_s = model.urgent_targets_s(terms, arrived_at)
        out.parts, out.merge_key, out.model, out.terms = parts, sub.merge_key, model, terms
        out.stalls = self._stalls
        if terms.allowed_misses is not None:
            out.tpot_target_s = terms.tpot_s
            # A request's first part speaks for all: the others must not be refused for waiting behind it.
            if first.index == 0:
                out.first_output_target_s = terms.first_output_s
        return out

    def _offer(self, out: Outgoing, queue: ModelQueue) -> None:
        out.queue = queue
        queue.offer(out, out.model.info.timeout_s(out.parts[0].sub.tensors))
        for part in out.parts:
            part.outgoing = out
