"""`fair` means nothing on a quota, however that is written."""

import pytest

from asgi_ratelimit import ConfigError, Limiter


@pytest.mark.parametrize(
    "numbers",
    [{"quota": "9/day"}, {"rate": "9/month"}, {"rate": "9/minute", "plans": {"default": "9/year"}}],
)
@pytest.mark.parametrize("fair", [True, "yes", {}])
def test_it_is_an_error(numbers, fair):
    limits = {"pool": numbers | {"per": "all", "fair": fair}}
    with pytest.raises(ConfigError, match=r"pool\.fair: a quota is not divided"):
        Limiter({"plans": {"default": "9/second"}, "limits": limits})


@pytest.mark.parametrize("fair", [False, "false", "${UNSET:-off}"])
def test_switching_it_off_is_no_mistake(fair):
    """YAML and variables give `false` as text."""
    limiter = Limiter({"limits": {"pool": {"quota": "9/day", "per": "all", "fair": fair}}})
    assert limiter.check("pool", "all").remaining == 8
