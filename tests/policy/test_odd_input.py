import pytest

from asgi_ratelimit import ConfigError, Limiter


@pytest.mark.parametrize("rate", ["10\xb3/day", "\u2460/day", "5/2\u2082 hours", "5/s burst 2\xb2"])
def test_a_sign_that_only_resembles_a_digit_is_not_read_as_one(rate):
    with pytest.raises(ConfigError, match="not a plain digit"):
        Limiter(rate)


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (r'{"plans": {"p": "1/s"}, "\ud800": 1}', r"'\ud800'"),
        (r'{"plans": {"p": "1/s\ud800"}}', "plans.p"),
        (r'{"limits": {"a": {"rate": "1/s", "per": "query:\ud800"}}}', "limits.a.per"),
        (r'{"plans": {"p": "1/s"}, "customers": {"a": {"api_keys": "\udc80"}}}', "api_keys"),
    ],
)
def test_half_a_surrogate_pair_is_a_mistake_with_a_place(tmp_path, content, place):
    (path := tmp_path / "policy.json").write_text(content)
    with pytest.raises(ConfigError) as raised:
        Limiter.from_file(path)
    (mistake,) = raised.value.args
    assert f"{place}: is not valid Unicode" in mistake


@pytest.mark.parametrize("line", ["plans.q = {}", "max_keys = {}", "customers.a.override = {}"])
def test_a_number_too_long_to_print_is_a_mistake(tmp_path, line):
    path = tmp_path / "policy.toml"
    path.write_text('plans.p = "1/s"\n' + line.format("0x" + "f" * 5000))
    with pytest.raises(ConfigError, match="far too large"):
        Limiter.from_file(path)


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis://h.invalid:0", "host or port is malformed"),
        ("redis://h.in\nvalid", "cannot be seen"),
        ("redis://h\0.invalid", "cannot be seen"),
        ("redis+sentinel://:pa@ss/s3cret@h.invalid", "percent-encode"),
        ("unix:///no/such.sock?ssl=true", "has no TLS"),
        ("unix:///no/such%00.sock", "absolute path"),
        ("rediss://h.invalid?ssl_ca_certs=" + "a" * 5000, "does not exist"),
    ],
    ids=lambda value: ascii(value[:40]),
)
def test_a_store_url_that_could_never_work_fails_at_load(url, advice):
    with pytest.raises(ConfigError, match=advice) as raised:
        Limiter("1/s", store=url)
    assert "s3cret" not in str(raised.value)


def test_a_socket_path_may_hold_an_at_sign():
    Limiter("1/s", store="unix://:pw@/no/such/redis@main.sock")
