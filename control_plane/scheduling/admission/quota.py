"""A tenant's limits on requests, tokens and concurrency."""

import math
from dataclasses import dataclass

_MINUTE_S = 60.0


@dataclass(frozen=True)
class Exceeded:
    setting: str
    limit: int
    retry_after_s: float  # infinite if the request alone is more than the limit


class _TokenBucket:
    """Refills evenly, and holds a minute's worth, which may be spent at once."""

    def __init__(self, setting: str, per_minute: int, earlier: "_TokenBucket | None") -> None:
        self._setting = setting
        self._per_minute = per_minute
        self._left = float(per_minute)
        self._as_of = -math.inf
        if earlier:
            self._left -= earlier._per_minute - earlier._left
            self._as_of = earlier._as_of

    def shortfall(self, amount: int, now: float) -> Exceeded | None:
        self.spend(0, now)
        if amount <= self._left:
            return None
        wait_s = (amount - self._left) / self._per_minute * _MINUTE_S
        return Exceeded(self._setting, self._per_minute, wait_s if amount <= self._per_minute else math.inf)

    def spend(self, amount: int, now: float) -> None:
        refilled = self._left + (now - self._as_of) / _MINUTE_S * self._per_minute
        self._left = min(self._per_minute, min(refilled, self._per_minute) - amount)
        self._as_of = now


class Quota:
    def __init__(
        self, requests_per_minute: int | None, tokens_per_minute: int | None, max_concurrent: int | None
    ) -> None:
        self.concurrent = 0
        self._requests: _TokenBucket | None = None
        self._tokens: _TokenBucket | None = None
        self.set_limits(requests_per_minute, tokens_per_minute, max_concurrent)

    def set_limits(self, requests: int | None, tokens: int | None, max_concurrent: int | None) -> None:
        """What has been spent stays spent."""
        self.limits = requests or 0, tokens or 0, max_concurrent or 0
        self._max_concurrent = max_concurrent
        self._requests = _TokenBucket("requests_per_minute", requests, self._requests) if requests else None
        self._tokens = _TokenBucket("tokens_per_minute", tokens, self._tokens) if tokens else None

    def shortfall(self, tokens: int, now: float) -> Exceeded | None:
        if self._max_concurrent and self.concurrent >= self._max_concurrent:
            return Exceeded("max_concurrent", self._max_concurrent, 1.0)
        for bucket, amount in ((self._tokens, tokens), (self._requests, 1)):
            if bucket and (exceeded := bucket.shortfall(amount, now)):
                return exceeded
        return None

    def take(self, tokens: int, now: float) -> Exceeded | None:
        """Takes a request, its expected tokens and a slot; or, if any is short, nothing."""
        if exceeded := self.shortfall(tokens, now):
            return exceeded
        self.concurrent += 1
        self._spend(1, tokens, now)
        return None

    def settle(self, taken_tokens: int, used_tokens: int, now: float) -> None:
        """Ends a request that was served, in whole or in part."""
        self.concurrent -= 1
        self._spend(0, used_tokens - taken_tokens, now)

    def refund(self, taken_tokens: int, now: float) -> None:
        """Ends a request that was refused."""
        self.concurrent -= 1
        self._spend(-1, -taken_tokens, now)

    def _spend(self, requests: int, tokens: int, now: float) -> None:
        if self._requests:
            self._requests.spend(requests, now)
        if self._tokens:
            self._tokens.spend(tokens, now)
