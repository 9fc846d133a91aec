"""Following a policy file as it changes."""

import gc
import sys

import pytest

from asgi_ratelimit import Limiter, limit
from tests.support.stores import only_on


def text(rate, algorithm="gcra", more=""):
    head = 'reload = true\nstore_timeout = "5s"'
    return f'{head}\n{more}\n[plans]\np = {{ rate = "{rate}", algorithm = "{algorithm}" }}\n'


@pytest.fixture
def poll(tick):
    """A change counts once two polls agree."""
    return lambda: (tick(), tick())


@pytest.fixture
def becomes(poll):
    def check(limiter, rate):
        poll()
        assert limiter.stats("p")[0].rate == rate

    return check


@pytest.fixture
def path(tmp_path):
    (tmp_path / "policy.toml").write_text(text("2/minute"))
    return tmp_path / "policy.toml"


@only_on(["memory", "file", "redis"])
@pytest.mark.parametrize("algorithm", ["gcra", "sliding_window"])
def test_usage_outlives_a_change_of_numbers(site, store, clock, path, becomes, algorithm):
    path.write_text(text("2/minute", algorithm))
    limiter = Limiter.from_file(path, store=store.url, prefix=store.prefix, clock=clock)
    app = site(limiter)
    assert app.statuses(3) == [200, 200, 429]
    path.write_text(text("10/minute", algorithm))
    becomes(limiter, "10/minute")
    assert app.get().remaining == 7
    path.write_text(text("1/minute", algorithm))
    becomes(limiter, "1/minute")
    wait = int(app.get().headers["retry-after-ms"]) / 1000
    store.advance(wait - 0.001)
    assert app.get().status == 429
    store.advance(0.001)
    assert app.get().status == 200
    limiter.close()


def test_a_replaced_file_and_a_swapped_link_are_followed(tmp_path, path, becomes):
    link = tmp_path / "current.toml"
    link.symlink_to(path)
    limiter = Limiter.from_file(link)
    becomes(limiter, "2/minute")
    (tmp_path / "new").write_text(text("3/minute"))
    (tmp_path / "new").replace(path)
    becomes(limiter, "3/minute")
    (tmp_path / "other.toml").write_text(text("4/minute"))
    (tmp_path / "next").symlink_to(tmp_path / "other.toml")
    (tmp_path / "next").replace(link)
    becomes(limiter, "4/minute")


def test_a_worker_that_was_idle_starts_from_the_current_file(path):
    limiter = Limiter.from_file(path)
    path.write_text(text("5/minute"))
    assert limiter.check("p", "a").limit == 5


def test_a_bad_or_missing_file_keeps_the_old_policy(path, logged, poll, becomes):
    limiter = Limiter.from_file(path)
    becomes(limiter, "2/minute")
    path.write_text(text("9/minuet"))
    poll()
    assert logged("did you mean 'minute'")
    path.unlink()
    poll()
    assert logged("cannot be read")
    assert (limiter.check("p", "a").limit, len(logged("not reloaded"))) == (2, 2)
    path.write_text(text("9/minute", more='prefix = "other"'))
    becomes(limiter, "9/minute")
    assert logged("only at a restart")


def test_a_file_that_would_break_a_mark_is_not_loaded(site, path, logged, poll):
    path.write_text(text("9/minute") + '[limits]\nsearch = "1/minute"')
    app = site(Limiter.from_file(path)).route("/search", limit("search"))
    assert app.get("/search").status == 200
    path.write_text(text("9/minute"))
    poll()
    assert logged("unknown named limit 'search'")
    assert app.get("/search").status == 429


def test_the_switch_can_be_turned_on_again(site, path, poll):
    path.write_text(text("0/minute", more="enabled = false"))
    app = site(Limiter.from_file(path))
    assert app.get().status == 200
    path.write_text(text("0/minute"))
    poll()
    assert app.get().status == 429


def test_a_file_too_large_to_reload_is_refused_but_loads_at_start_up(
    path, logged, monkeypatch, poll, becomes
):
    monkeypatch.setattr("asgi_ratelimit.policy.reloading._LARGEST_RELOAD", 1000)
    limiter = Limiter.from_file(path)
    becomes(limiter, "2/minute")
    path.write_text(text("9/minute") + "".join(f"[customers.c{n}]\n" for n in range(100)))
    poll()
    [line] = logged("not reloaded")
    assert "lookup" in line
    assert limiter.check("p", "a").limit == 2
    assert Limiter.from_file(path).check("p", "a").limit == 9
    assert len(logged("too large to reload")) == 2


def test_loading_makes_no_full_collection_and_leaves_the_collector_as_it_was(path):
    path.write_text(text("9/minute") + "".join(f"[customers.c{n}]\n" for n in range(3000)))
    usual, while_parsing = gc.get_threshold(), []

    def note(phase, info):
        frame = sys._getframe()
        while frame and not frame.f_globals["__name__"].startswith("tomllib"):
            frame = frame.f_back
        if frame:
            while_parsing.append(info["generation"])

    gc.freeze()  # so that a few new objects are enough to call for a full collection
    gc.collect()
    gc.set_threshold(100, 1, 1)
    eager = gc.get_threshold()
    gc.callbacks.append(note)
    try:
        Limiter.from_file(path)
        assert gc.get_threshold() == eager
    finally:
        gc.callbacks.remove(note)
        gc.set_threshold(*usual)
        gc.unfreeze()
    assert while_parsing and 2 not in while_parsing
