import hashlib

import pytest

from control_plane.errors import BadInput
from control_plane.spec.gateway import load_gateway


def read(tmp_path, text):
    (tmp_path / "gateway.yaml").write_text(text)
    return load_gateway(tmp_path / "gateway.yaml", [])


def test_a_whole_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ADMIN", "s3cret\n")
    (tmp_path / "premium.yaml").write_text("ttft: 200ms")
    digest = hashlib.sha256(b"s3cret").digest()
    config = read(
        tmp_path,
        f"""
admin_key: env:ADMIN
tenants:
  acme: {{key: "sha256:{hashlib.sha256(b"a").hexdigest()}", slas: [Premium, documents], weight: 2}}
  42: {{key: plain}}
cache: {{ttl: 5m, max_size: 256MB}}
slas: [premium.yaml]
models:
  chat: {{fallback: [small, {{url: "https://example.com/v1/", model: big, key: hush}}], cache: false}}
""",
    )
    file = config.file
    assert (file.admin_key, file.tenants["acme"].key) == (digest, hashlib.sha256(b"a").digest())
    assert (list(file.tenants), file.cache.ttl, file.cache.max_size) == (["acme", "42"], 300, 256_000_000)
    assert (config.classes["premium"].ttft, config.default_class.name) == (0.2, "chat")
    assert [(each.model, each.url) for each in file.models["chat"].fallback] == [
        ("small", None),
        ("big", "https://example.com/v1"),
    ]
    assert "hush" not in repr(config)


def test_the_cache_is_off_unless_present(tmp_path):
    assert read(tmp_path, "tenants:").file.cache is None
    assert read(tmp_path, "cache:").file.cache.ttl == 300


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tenant: {}", "did you mean 'tenants'"),
        ("admin_key: env:HEADWAY_UNSET", "admin_key: the environment variable 'HEADWAY_UNSET' is not set"),
        ("admin_key:", "admin_key: should be env:NAME"),
        ("admin_key: sha256:s3cret", "64 hexadecimal"),
        ("admin_key: s3cret with spaces", "without spaces"),
        ("tenants: {a: s3cret}", "tenants.a: should be a mapping"),
        ("tenants: {a: {key:s3cret}}", "a space after the colon"),
        ("admin_key:s3cret", "a space after the colon"),
        ("tenants: {a: {key: s3cret}, b: {key: s3cret}}", "tenants.a.key: is also another's"),
        ("tenants: {a: {key: s3cret, slas: [chatt]}}", "did you mean 'chat'"),
        ("tenants: {a: {key: s3cret, weight: 0}}", "tenants.a.weight"),
        ("cache: {ttl: 300}", "cache.ttl: 300 needs a unit"),
        ("cache: {max_size: 256}", "cache.max_size: 256 needs a unit"),
        ("models: {chat: {route: cost, fallback: [b]}}", "needs a cost"),
        ("models: {chat: {fallback: [{model: b, url: 'ftp://x'}]}}", "should be a URL"),
    ],
)
def test_a_bad_file_says_what_to_fix_and_never_quotes_a_key(tmp_path, text, words):
    with pytest.raises(BadInput) as refusal:
        read(tmp_path, text)
    assert words in str(refusal.value) and "gateway.yaml" in str(refusal.value)
    assert "s3cret" not in str(refusal.value)
