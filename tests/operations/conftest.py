from tests.support.fleet import in_front, pair, root, start_replica, traffic  # noqa: F401
