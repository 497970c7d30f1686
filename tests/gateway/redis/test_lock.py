import asyncio

import redis

from control_plane.gateway.redis import sharing
from tests.support.clients import eventually
from tests.support.programs import redis_server


def test_a_lock_is_renewed_for_as_long_as_it_is_held(monkeypatch):
    async def check(url, client):
        one, other = sharing.Sharing(url), sharing.Sharing(url)
        await asyncio.gather(one.connect(), other.connect())
        heartbeat = asyncio.create_task(one.keep_alive())
        async with one.locked("rollout") as is_ours:
            (key,) = client.keys("*rollout:index")
            client.expire(key, 1000)
            await asyncio.to_thread(eventually, lambda: client.ttl(key) > 1000)
            async with other.locked("rollout") as is_theirs:
                assert is_ours and not is_theirs
        heartbeat.cancel()
        await asyncio.gather(one.close(), other.close())
        assert not client.exists(key)

    monkeypatch.setattr(sharing, "_LOCK_S", 10_000)
    with redis_server() as server, redis.Redis.from_url(server.url) as client:
        asyncio.run(check(f"{server.url}?socket_timeout=600", client))
