"""The alert rules name only what the metrics have, and an incident's commands work."""

import re
import shlex
from contextlib import closing

import pytest
import yaml
from prometheus_client import CollectorRegistry

from asgi_ratelimit import Limiter
from asgi_ratelimit.cli import main
from asgi_ratelimit.prometheus import Metrics
from tests.support.pages import Page
from tests.support.quick_site import QuickSite

[GROUP] = yaml.safe_load(Page("docs/operating.md").only("yaml"))["groups"]
PROMQL = {"sum", "by", "rate", "unless", "offset"}


@pytest.fixture
def samples(make):
    """What is exported after an admission and a refusal."""
    registry = CollectorRegistry()
    QuickSite(make("1/minute", on_decision=Metrics(registry=registry))).statuses(2)
    return [sample for metric in registry.collect() for sample in metric.samples]


def test_there_is_a_rule_for_a_degraded_store_and_for_a_surge():
    names = [rule["alert"] for rule in GROUP["rules"]]
    assert names == ["RateLimitStoreDegraded", "RateLimitRefusalSurge"]


@pytest.mark.parametrize("rule", GROUP["rules"], ids=lambda rule: rule["alert"])
def test_every_metric_and_label_in_a_rule_exists(rule, samples):
    expression = rule["expr"]
    selectors = re.findall(r"(ratelimit_\w+)(?:\{(.*?)\})?", expression)
    assert selectors
    labels = set()
    for metric, matchers in selectors:
        wanted = dict(re.fullmatch(r'(\w+)="(.*)"', x).groups() for x in matchers.split(",") if x)
        found = [x for x in samples if x.name == metric and wanted.items() <= x.labels.items()]
        assert found, (metric, wanted)
        labels |= found[0].labels.keys()
    other_words = re.findall(r"\b[a-z_]\w*", re.sub(r"ratelimit_\w+(\{.*?\})?", "", expression))
    assert set(other_words) - PROMQL <= labels


def test_the_log_line_is_as_shown(make, logged):
    QuickSite(make("1/minute")).statuses(2, user="auth0|5f7c")
    [line] = logged("refused")
    assert Page("docs/operating.md").only("text") == f"INFO:asgi_ratelimit:{line}\n"


def test_each_command_for_an_incident_succeeds(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ratelimit.toml").write_text(
        f'store = "file://{tmp_path}/store"\nplans.free = "1/minute"\ncustomers.acme.plan = "free"'
    )
    with closing(Limiter.from_file("ratelimit.toml")) as limiter:
        limiter.check("free", "acme")
    blocks = [each.text for each in Page("docs/operating.md").samples if each.language == "sh"]
    assert blocks
    for line in "".join(blocks).splitlines():
        program, *arguments = shlex.split(line.removesuffix(" --watch"))
        assert (program, main(arguments)) == ("asgi-ratelimit", 0), capsys.readouterr()
