"""The dashboard, in headless Chromium."""

import contextlib
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from decimal import ROUND_HALF_UP, Decimal

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from support.models import token_ids
from support.server import GREEDY, KEY, cached
from warmstate.runtime.sizes import format_size

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run"]
OFFLINE += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=chromium, args=OFFLINE)) as browser,
    ):
        yield browser


@pytest.fixture
def page(browser, server):
    """Whatever a test does with it, the page breaks no rule of its policy, and asks for nothing but its figures."""
    urls, complaints = set(), []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("request", lambda request: urls.add(request.url))
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(f"{server.url}/dashboard")
        yield page
    assert urls == {f"{server.url}/dashboard", f"{server.url}/dashboard/data"}
    assert [text for text in complaints if not text.startswith("Failed to load resource")] == []


@contextlib.contextmanager
def traffic(server, sequences):
    over = threading.Event()

    def keep_asking():
        while not over.is_set():
            server.complete([5], n=sequences, max_tokens=500)

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(keep_asking)
        try:
            yield
        finally:
            over.set()
    asking.result()


def sign_in(page, key=KEY):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button").click()


def expect_figures(row, **figures):
    for name, text in figures.items():
        expect(row.locator(f"[data-figure={name}]")).to_have_text(f"{text:,}" if isinstance(text, int) else text)


def size(count):
    return format_size(count).replace("KiB", " KiB").replace("MiB", " MiB") if count else "0 B"


def hit_rate(counts):
    percent = Decimal(100 * counts["cached_tokens"] / counts["prompt_tokens"])
    return f"{percent.quantize(Decimal('0.1'), ROUND_HALF_UP)}%"  # as JavaScript rounds


def test_the_page_follows_traffic_and_shows_the_figures_of_the_stats_route(page, server):
    sign_in(page)
    running = page.locator("[data-tile=running] strong")
    with traffic(server, sequences=8):
        expect(running).to_have_text("8")
        live = size(8 * server.stats()["ranks"][0]["slot_bytes"])
        expect(page.locator("#ranks [data-figure=live]", has_text=live)).to_have_count(1)

    prompts, name = [token_ids(300) for _ in range(6)], uuid.uuid4().hex
    server.complete(prompts)
    body = GREEDY | {"prompt": prompts[0], "max_tokens": 7}
    answer = server.http.post("/v1/completions", json=body, headers={"x-request-id": name})
    server.await_idle()
    expect_figures(
        page.locator(f"#requests tr:first-child[data-request='{name}']"),
        ranks=answer.headers["x-warmstate-rank"],
        prompt_tokens=300,
        cached_tokens=cached(answer.json()),
        completion_tokens=7,
    )
    stats = server.stats()
    expect(running).to_have_text("0")
    expect(page.locator("[data-tile=hit_rate] strong")).to_have_text(hit_rate(stats["total"]))
    for cause, tokens in stats["total"]["computed_tokens"].items():
        expect(page.locator(f"[data-cause={cause}] b")).to_have_text(f"{tokens:,}")
    for rank in stats["ranks"]:
        expect_figures(
            page.locator(f"#ranks [data-rank='{rank['dp_rank']}']"),
            live=size(0),
            checkpoint=size(rank["state_bytes"]),
            kv=size(rank["kv_bytes"]),
            free=size(rank["free_bytes"]),
            hit_rate=hit_rate(rank),
            restarts=rank["restarts"],
        )
    for chart in "hit_rate", "first_token_seconds", "between_tokens_seconds":
        expect(page.locator(f"#{chart} path[d^=M]")).to_have_count(2)


def test_the_page_needs_no_key_but_its_figures_do(page, server):
    policy = httpx.get(f"{server.url}/dashboard", trust_env=False).headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    sign_in(page, "wröng ☃")
    expect(page.locator("#key-note")).to_contain_text("refused")
    expect(page.locator("#figures")).to_be_hidden()
    sign_in(page)
    expect(page.locator("#model")).to_have_text("tiny")
    page.reload()
    expect(page.locator("#model")).to_have_text("tiny")


def test_markup_stays_text_and_an_outage_is_shown_and_outlived(page, server):
    figures = server.http.get("/dashboard/data").json() | {"model": "<img src=x>"}
    figures["ranks"][1] |= {"serving": False, "cache": None}
    page.route("**/data", lambda route: route.fulfill(json=figures))
    page.reload()
    expect(page.locator("#model")).to_have_text("<img src=x>")
    expect(page.locator("#status")).to_have_text("a rank is down")
    page.route("**/data", lambda route: route.abort())
    expect(page.locator("#status")).to_have_text("no answer from the server")
    page.unroute("**/data")
    sign_in(page)
    expect(page.locator("#status")).to_have_text("live")
