"""A tenant's limits on requests, tokens and concurrency."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MINUTE_S = 60.0


@dataclass(frozen=True)
class Exceeded:
    setting: str
    limit: int
    retry_after_s: float  # infinite if the request alone is more than the limit


class Standing(NamedTuple):
    limit: int
    remaining: int
    full_in_s: float


@dataclass
class _TokenBucket:
    """Refills evenly, and holds a minute's worth, which may be spent at once."""

    setting: str
    per_minute: int = 0  # 0 is no limit
    spent: float = 0.0
    as_of: float = 0.0

    def shortfall(self, amount: int, now: float) -> Exceeded | None:
        self.spend(0, now)
        if not self.per_minute or (lacking := self.spent + amount - self.per_minute) <= 0:
            return None
        wait_s = lacking / self.per_minute * _MINUTE_S
        return Exceeded(self.setting, self.per_minute, wait_s if amount <= self.per_minute else math.inf)

    def spend(self, amount: int, now: float) -> None:
        # Another worker may have read the clock later, and still have got here first.
        now = max(now, self.as_of)
        still_spent = max(0.0, self.spent - (now - self.as_of) / _MINUTE_S * self.per_minute)
        self.spent, self.as_of = max(0.0, still_spent + amount) if self.per_minute else 0.0, now


class Quota:
    is_limited = False

    def __init__(
        self, requests_per_minute: int | None, tokens_per_minute: int | None, max_concurrent: int | None
    ) -> None:
        self.concurrent = self.concurrent_elsewhere = 0
        self._requests, self._tokens = _TokenBucket("requests_per_minute"), _TokenBucket("tokens_per_minute")
        self.set_limits(requests_per_minute, tokens_per_minute, max_concurrent)

    def set_limits(self, requests: int | None, tokens: int | None, max_concurrent: int | None) -> None:
        """What has been spent stays spent."""
        self.limits = requests or 0, tokens or 0, max_concurrent or 0
        self._requests.per_minute, self._tokens.per_minute, self._max_concurrent = self.limits
        self.is_limited = any(self.limits)

    @property
    def spending(self) -> Sequence[float]:
        """What has been spent and as of when, of requests and then of tokens."""
        return self._requests.spent, self._requests.as_of, self._tokens.spent, self._tokens.as_of

    @spending.setter
    def spending(self, values: Sequence[float]) -> None:
        self._requests.spent, self._requests.as_of, self._tokens.spent, self._tokens.as_of = values

    def shortfall(self, tokens: int, now: float) -> Exceeded | None:
        return self._shortfall(tokens, now)

    def standing(self, now: float) -> dict[str, Standing]:
        """Of "requests" and of "tokens", where they are limited."""
        self._spend(0, 0, now)
        return {
            name: Standing(limit, max(0, int(limit - bucket.spent)), bucket.spent / limit * _MINUTE_S)
            for name, bucket in (("requests", self._requests), ("tokens", self._tokens))
            if (limit := bucket.per_minute)
        }

    def _shortfall(self, tokens: int, now: float) -> Exceeded | None:
        if self._max_concurrent and self.concurrent + self.concurrent_elsewhere >= self._max_concurrent:
            return Exceeded("max_concurrent", self._max_concurrent, 1.0)
        return self._tokens.shortfall(tokens, now) or self._requests.shortfall(1, now)

    def take(self, tokens: int, now: float) -> Exceeded | None:
        """Takes a request, its expected tokens and a slot; or, if any is short, nothing."""
        if self.is_limited:
            return self._take(tokens, now)
        self.concurrent += 1
        return None

    def settle(self, taken_tokens: int, used_tokens: int, now: float) -> None:
        """Ends a request that was served, in whole or in part."""
        self.concurrent -= 1
        if self.is_limited:
            self._end(0, used_tokens - taken_tokens, now)

    def refund(self, taken_tokens: int, now: float) -> None:
        """Ends a request that was refused."""
        self.concurrent -= 1
        if self.is_limited:
            self._end(-1, -taken_tokens, now)

    def _take(self, tokens: int, now: float) -> Exceeded | None:
        if exceeded := self._shortfall(tokens, now):
            return exceeded
        self.concurrent += 1
        self._spend(1, tokens, now)
        return None

    def _end(self, requests: int, tokens: int, now: float) -> None:
        self._spend(requests, tokens, now)

    def _spend(self, requests: int, tokens: int, now: float) -> None:
        self._requests.spend(requests, now)
        self._tokens.spend(tokens, now)
