"""The command, on SQLite and PostgreSQL."""

import pytest

from tests.support.databases import TABLE, admitted


@pytest.fixture
def policy(database, write_policy):
    return write_policy(plans={"p": "5/month"}, store=database.url, store_timeout="5s")


def test_check_connects_and_has_no_warning_for_a_quota(cli, database, policy, tmp_path):
    result = cli("check", policy, "--connect", "--strict", "--json")
    assert result.code == 0, result.text
    reach, server = {"sqlite": ("this host", "SQLite"), "postgres": ("the fleet", "PostgreSQL")}[
        database.kind
    ]
    assert result.json["store"]["reach"] == reach
    assert server in result.json["store"]["found"]["server"]
    # A file of the operator's could lock the server's user out.
    assert list(tmp_path.iterdir()) == [policy]


def test_peek_stats_and_reset(cli, database, policy):
    def left():
        return [x["remaining"] for x in cli("peek", policy, "p", "ann", "--json").json["limits"]]

    limiter = database.limiter("5/month")
    assert admitted(limiter, "ann", 7) == 5
    limiter.close()
    assert left() == [0]
    [totals] = cli("stats", policy, "--json").json["limits"]
    assert (totals["allowed"], totals["denied"]) == (5, 2)
    assert cli("reset", policy, "p", "ann").code == 0
    assert left() == [5]


def test_explain_shows_the_statements_and_connects_to_nothing(cli, database, policy, tmp_path):
    commands = cli("explain", policy, "GET", "/", "--json").json["commands"]
    assert (commands[0][0].split()[0], commands[-1]) == ("BEGIN", ["COMMIT"])
    assert all(TABLE in statement for statement, *_ in commands[1:-1])
    assert list(tmp_path.iterdir()) == [policy]


def test_a_file_that_does_not_exist_is_not_created(cli, write_policy, tmp_path):
    policy = write_policy(plans={"p": "5/month"}, store=f"sqlite:///{tmp_path}/typo.db")
    result = cli("peek", policy, "p", "ann")
    assert (result.code, "does not exist" in result.err) == (1, True)
    assert list(tmp_path.iterdir()) == [policy]


def test_a_failed_login_is_named_without_its_password(cli, write_policy, shared_postgres):
    url = shared_postgres.url.replace("postgres@", "stranger:hunter2@")
    policy = write_policy(plans={"p": "5/month"}, store=url, store_timeout="5s")
    result = cli("check", policy, "--connect")
    assert (result.code, "hunter2" in result.text) == (1, False)
    assert "password authentication failed" in " ".join(result.text.split())
