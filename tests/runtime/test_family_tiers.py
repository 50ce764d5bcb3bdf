"""Every kind of state through the lower tiers."""

import pytest
from test_lower_tiers import TOLERANCE, lose_device, run, start

from support.models import completion_error, token_ids


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("name", ["granite", "nemotron", "lfm2", "olmo", "kimi", "ling", "lfm3", "falcon"])
def test_a_checkpoint_comes_back_whole(model, tmp_path, name, tier):
    options = {"host_cache_memory": "16MiB"} if tier == "host" else {"disk_cache": tmp_path}
    llm, prompt = start(model(name), **options), token_ids(1000)
    run(llm, prompt)
    lose_device(llm)
    fetched = run(llm, prompt)
    assert fetched.cached_tokens == 992
    assert completion_error(model(name), fetched) < TOLERANCE
