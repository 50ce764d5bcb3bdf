"""Reads what a server shows of itself."""

import re

from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from support.server import KEY
from warmstate.api.cli import app


def scrape(server):
    """Keyed by the name and then the labels' values, in the order of the labels' names."""
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        (sample.name.removeprefix("warmstate_"), *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


def printed_stats(server):
    """The output of `warmstate stats`, with one space between columns."""
    result = CliRunner().invoke(app, ["stats", "--url", server.url], env={"WARMSTATE_API_KEY": KEY})
    assert result.exit_code == 0, result.exception
    return re.sub(" +", " ", result.stdout)
