"""Which store a policy means: its URL, the paths in it, and what overrides it."""

import shutil

import pytest

from asgi_ratelimit import ConfigError, Limiter
from asgi_ratelimit.limiter import engine_of
from tests.support.redis_servers import RedisServer


@pytest.fixture
def policy_in(tmp_path, monkeypatch):
    """Writes `app/policy.toml` with this store, and works from the folder `elsewhere`."""
    for name in ("app", "elsewhere"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    def write(store):
        path = tmp_path / "app/policy.toml"
        path.write_text(f'store = "{store}"\nstore_timeout = "5s"\nplans.p = "10/month"')
        return path

    return write


def databases(folder):
    return [str(path.relative_to(folder)) for path in folder.rglob("*.db")]


@pytest.mark.parametrize("store", ["sqlite:///limits.db", "sqlite:///./limits.db", "${STORE}"])
def test_a_relative_database_lies_beside_the_policy(policy_in, tmp_path, monkeypatch, store):
    monkeypatch.setenv("STORE", "sqlite:///limits.db\n")
    path = policy_in(store)
    (link := tmp_path / "link.toml").symlink_to(path)
    for spelling in (path, "../app/policy.toml", link):
        Limiter.from_file(spelling).grant("p", "ann", 5)
    monkeypatch.chdir(path.parent)
    assert Limiter.from_file("policy.toml").peek("p", "ann").remaining == 25
    assert databases(tmp_path) == ["app/limits.db"]


def test_a_mounted_policys_folder_is_the_one_that_outlives_an_update(policy_in, tmp_path):
    path = policy_in("sqlite:///limits.db")
    (version := tmp_path / "app/..2025_01_31").mkdir()
    path.symlink_to(path.rename(version / path.name))
    Limiter.from_file(path).grant("p", "ann", 5)
    assert databases(tmp_path) == ["app/limits.db"]


@pytest.mark.parametrize("is_also_beside_the_policy", [True, False])
def test_another_database_in_the_working_folder(policy_in, tmp_path, is_also_beside_the_policy):
    path = policy_in("sqlite:///limits.db")
    if is_also_beside_the_policy:
        Limiter.from_file(path).grant("p", "ann", 5)
    Limiter("10/month", store="sqlite:///limits.db").grant("default", "ann", 5)
    with pytest.raises(ConfigError) as raised:
        Limiter.from_file(path)
    for folder in ("app", "elsewhere"):
        assert str(tmp_path / folder / "limits.db") in str(raised.value)


def test_a_path_that_the_program_gives_starts_at_the_working_folder(policy_in, tmp_path):
    Limiter.from_file(policy_in("memory://"), store="sqlite:///limits.db").grant("p", "ann", 5)
    assert databases(tmp_path) == ["elsewhere/limits.db"]


def test_a_relative_certificate_lies_beside_the_policy(policy_in, tmp_path):
    with RedisServer(tls=True) as server:
        shutil.copy(server.ca_file, tmp_path / "app/ca.pem")
        limiter = Limiter.from_file(policy_in(f"{server.url}?ssl_ca_certs=ca.pem"))
        assert not limiter.check("p", "ann").degraded
        limiter.close()


def test_a_relative_file_of_postgresqls_is_looked_for_in_the_same_way(policy_in, tmp_path):
    (tmp_path / "elsewhere/ca.pem").touch()
    (tmp_path / "elsewhere/system").touch()
    Limiter.from_file(policy_in("postgresql://h.invalid/db?sslrootcert=system"))
    with pytest.raises(ConfigError, match=r"app/ca\.pem, but the working folder has"):
        Limiter.from_file(policy_in("postgresql://h.invalid/db?sslrootcert=ca.pem"))


@pytest.mark.parametrize("blank", ["", " \n"])
def test_a_blank_store_argument_means_the_policys(policy_in, tmp_path, blank):
    Limiter.from_file(policy_in("sqlite:///limits.db"), store=blank).grant("p", "ann", 5)
    assert databases(tmp_path) == ["app/limits.db"]


@pytest.mark.parametrize("blank", ["", " \n"])
@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("store", "${BLANK}"),
        ("store", "sqlite:///${BLANK}/limits.db"),
        ("store", "redis://h.invalid/${BLANK}"),
        ("prefix", "app-${BLANK}"),
    ],
)
def test_an_empty_variable_never_moves_the_budgets(monkeypatch, blank, key, text):
    monkeypatch.setenv("BLANK", blank)
    with pytest.raises(ConfigError) as raised:
        Limiter({"plans": {"p": "1/s"}, key: text})
    [mistake] = raised.value.args
    assert f"{key}: the variable BLANK is empty; set it" in mistake


@pytest.mark.parametrize("store", ["${BLANK:-}", "redis://:${BLANK}@h.invalid"])
def test_a_variable_may_be_empty_with_a_default_or_as_a_password(monkeypatch, store):
    monkeypatch.setenv("BLANK", "")
    assert Limiter({"enabled": False, "plans": {"p": "0/s"}, "store": store}).check("p", "a")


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
    limiter = Limiter("1/s", store="unix://:pw@/no/such/redis@main.sock")
    assert engine_of(limiter).policy.store.url.path == "/no/such/redis@main.sock"


@pytest.mark.parametrize(
    "url",
    [
        "redis://:s3cret@host:port",
        "redis://:s3/cret@host",
        "redis://u:s3#cret@h",
        "rdis://:s3cret@h",
        "redis://:s3?cret@host",
        "redis://:s3cret@host/x",
        "redis://u:12/s3cret@host",
    ],
)
def test_a_bad_url_never_shows_the_password(url):
    with pytest.raises(ConfigError) as raised:
        Limiter("1/s", store=url)
    text = str(raised.value)
    assert "store: " in text
    assert "cret" not in text and "s3" not in text
