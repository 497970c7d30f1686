from tests.support.fleet import in_front_of, pair, root, start_replica, traffic  # noqa: F401
